"""Pins every product's operands and result to specs that agree.

Given specs that are at odds, XLA's partitioner moves data inside the product, and up to jax 0.12.1 it can
leave the rows on the wrong devices: a right loss beside wrong gradients. Pinned, the data moves beforehand.
A mesh with one axis has only one order of devices, and needs no guard.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxlayout.trace.dimensions import slides
from jaxlayout.trace.graph import SEALED, Graph, Op, Value, flat, read
from jaxlayout.trace.primitives import PRODUCTS
from jaxlayout.trace.replay import constraining, edited, replay
from jaxlayout.trace.splits import Specs, spec_of

_SCOPE = "jaxlayout.guard"


def needs_guard(mesh: AbstractMesh) -> bool:
    return sum(size > 1 for size in mesh.shape.values()) > 1


def with_guard(
    traced: jax.stages.Traced, arguments: Any, shardings: Any, mesh: AbstractMesh
) -> Callable[..., Any]:
    """The function that was traced with these arguments and output shardings. It cannot be differentiated."""
    graph = read(traced.jaxpr)
    inputs = [getattr(getattr(a, "sharding", None), "spec", ()) for a in jax.tree.leaves(arguments)]
    outputs = jax.tree.leaves(jax.tree.broadcast(shardings, traced.out_info))
    graph.ops = guard_products(graph, inputs, outputs, mesh, sealed=())

    def guarded(*arguments: Any) -> Any:
        return jax.tree.unflatten(
            jax.tree.structure(traced.out_info), replay(graph, jax.tree.leaves(arguments))
        )

    return guarded


def guard_products(
    graph: Graph,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    mesh: AbstractMesh,
    sealed: Sequence[str] = SEALED,
    unsure: Callable[[Value], bool] = lambda _: False,
) -> list[Op]:
    """`unsure` tells the values that may be split further than the graph shows."""
    ops = flat(graph.ops)
    if not any(op.name in PRODUCTS for op in ops):
        return graph.ops
    specs = Specs(replace(graph, ops=ops), inputs, outputs)
    splits = specs.spread(mesh.shape)

    def edit(op: Op, _: Any) -> list[Op] | None:
        if op.name not in PRODUCTS:
            return None
        agreed, named = specs.agree(op, splits), specs.labels[op]
        sure = {
            name
            for value, names in zip(op.inputs, named, strict=False)
            if not unsure(value)
            for name in names
        }

        def entry(axes: tuple[str, ...] | None, name: Any) -> Any:
            # A window needs its neighbours' entries, and how they travel is the compiler's affair.
            left_open = axes is None or slides(op, name) or not (axes or name in sure)
            return PartitionSpec.UNCONSTRAINED if left_open else axes or None

        *pins, last = (
            NamedSharding(mesh, PartitionSpec(*map(entry, spec_of(split, mesh.shape), names)))
            for split, names in zip((*agreed.operands, *agreed.results), named, strict=True)
        )
        steps = [
            constraining(v, Value.of(v), pin, op, _SCOPE) for v, pin in zip(op.inputs, pins, strict=True)
        ]
        product = replace(op, inputs=[step.outputs[0] for step in steps], outputs=[Value.of(op.outputs[0])])
        return [*steps, product, constraining(product.outputs[0], op.outputs[0], last, op, _SCOPE)]

    return edited(graph.ops, edit, sealed)
