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

from jaxlayout.layout.record import Spec
from jaxlayout.trace.dimensions import slides
from jaxlayout.trace.graph import PARTITIONED, Graph, Op, Value, every, flat, read
from jaxlayout.trace.primitives import PRODUCTS
from jaxlayout.trace.replay import constraining, edited, replay
from jaxlayout.trace.splits import Agreement, Specs, spec_of

_SCOPE = "jaxlayout.guard"


def needs_guard(mesh: AbstractMesh) -> bool:
    return sum(size > 1 for size in mesh.shape.values()) > 1


class Pins:
    """How a graph's products are best split. `inputs` and `outputs` are as for `Specs`."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        mesh: AbstractMesh,
        unsure: Callable[[Value], bool] = lambda _: False,
    ) -> None:
        """`unsure` tells the values that may be split further than the graph shows."""
        self.mesh, self._unsure = mesh, unsure
        self.specs = Specs(replace(graph, ops=flat(graph.ops)), inputs, outputs)
        self._splits = self.specs.spread(mesh.shape)

    def spec(self, value: Value) -> Spec:
        """An axis that is shared out over several dimensions counts for the first."""
        spec: list[tuple[str, ...]] = []
        for factors in self._splits.get(value, ((),) * len(value.shape)):
            spec.append(tuple(dict.fromkeys(f.axis for f in factors if not any(f.axis in a for a in spec))))
        return tuple(spec)

    def agreement(self, op: Op) -> Agreement:
        return self.specs.agree(op, self._splits)

    def of(self, op: Op) -> list[NamedSharding]:
        """For each operand, and then the result."""
        agreed, named = self.agreement(op), self.specs.labels[op]
        sure = {
            name for v, names in zip(op.inputs, named, strict=False) if not self._unsure(v) for name in names
        }

        def entry(axes: tuple[str, ...] | None, name: Any) -> Any:
            # A window needs its neighbours' entries, and how they travel is the compiler's affair.
            left_open = axes is None or slides(op, name) or not (axes or name in sure)
            return PartitionSpec.UNCONSTRAINED if left_open else axes or None

        return [
            NamedSharding(self.mesh, PartitionSpec(*map(entry, spec_of(split, self.mesh.shape), names)))
            for split, names in zip((*agreed.operands, *agreed.results), named, strict=True)
        ]


LastPass = Callable[[list[Op], Pins], list[Op]]
"""Edits a whole step, after it has been differentiated."""


def guard_products(ops: list[Op], pins: Pins, sealed: Sequence[str] = PARTITIONED) -> list[Op]:
    def edit(op: Op, _: Any) -> list[Op] | None:
        if op.name not in PRODUCTS:
            return None
        *firsts, last = pins.of(op)
        steps = [
            constraining(v, Value.of(v), pin, op, _SCOPE) for v, pin in zip(op.inputs, firsts, strict=True)
        ]
        product = replace(op, inputs=[step.outputs[0] for step in steps], outputs=[Value.of(op.outputs[0])])
        return [*steps, product, constraining(product.outputs[0], op.outputs[0], last, op, _SCOPE)]

    return edited(ops, edit, sealed)


def after(
    passes: Sequence[LastPass], traced: jax.stages.Traced, arguments: Any, shardings: Any, mesh: AbstractMesh
) -> Callable[..., Any] | None:
    """What becomes of the function that was traced with these arguments and output shardings, if anything."""
    graph = read(traced.jaxpr)
    if not any(op.name in PRODUCTS for op in every(graph.ops)):
        return None
    inputs = [getattr(getattr(a, "sharding", None), "spec", ()) for a in jax.tree.leaves(arguments)]
    pins = Pins(graph, inputs, jax.tree.leaves(jax.tree.broadcast(shardings, traced.out_info)), mesh)
    for edit in passes:
        graph.ops = edit(graph.ops, pins)

    def step(*arguments: Any) -> Any:
        return jax.tree.unflatten(
            jax.tree.structure(traced.out_info), replay(graph, jax.tree.leaves(arguments))
        )

    return step
