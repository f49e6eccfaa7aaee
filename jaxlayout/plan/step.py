"""A run's traced step, with what each of its values is. One trace serves every mesh with the same specs."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxlayout.layout.mesh import abstract_mesh
from jaxlayout.plan.hardware import Hardware
from jaxlayout.step.placement import Arrangement
from jaxlayout.step.program import Program
from jaxlayout.trace.graph import Op, Value, flatten_jaxpr
from jaxlayout.trace.splits import Specs

_SCORES = "BTNH,BSNH->BNTS"
"""The scope of the first product in `jax.nn.dot_product_attention`."""


class TracedStep:
    def __init__(self, arrangement: Arrangement, hardware: Hardware) -> None:
        program = Program(arrangement, abstract_mesh(arrangement.layout.mesh))
        self.graph = graph = flatten_jaxpr(program.trace_step().jaxpr, "tpu" if hardware.torus else "cuda")
        state, batch = jax.tree.leaves(program.abstract_state), jax.tree.leaves(program.abstract_batch())
        for value, array in zip(graph.outputs, state, strict=False):
            stored = Value(value.shape, value.dtype, value.size)
            graph.ops.append(
                Op("sharding_constraint", [value], [stored], {"sharding": array.sharding}, "", None)
            )
        graph.outputs[: len(state)] = [op.outputs[0] for op in graph.ops[len(graph.ops) - len(state) :]]
        self.specs = Specs(graph, [*(a.sharding.spec for a in state), (), *(a.sharding.spec for a in batch)])
        self.batch = graph.inputs[len(state) + 1 :]

        self._from_batch = set(self.batch)
        self.scores: set[Value] = set()
        """Attention's scores and weights, one for each pair of tokens."""
        sizes = set()
        for op in graph.ops:
            if op.name == "enter" or not self._from_batch.isdisjoint(op.inputs):
                self._from_batch.update(op.outputs)
            if _SCORES in op.scope and op.name == "dot_general" and not self.scores.intersection(op.inputs):
                sizes.add(outline(op.outputs[0].shape))
            self.scores.update(v for v in op.outputs if sizes and outline(v.shape) in sizes)
        leaves = (leaf for leaf in arrangement.blueprint.state.leaves if leaf.group == "params")
        self._weights = {outline(leaf.shape[start:]) for leaf in leaves for start in (0, 1)}

    def is_weight(self, value: Value) -> bool:
        """Whether it is shaped like a parameter or like one layer of it, as copies and gradients are."""
        return outline(value.shape) in self._weights

    def kind(self, value: Value) -> str:
        if not self.is_weight(value):
            return "activations"
        return "gradients" if value in self._from_batch else "weight_copies"


def signature(arrangement: Arrangement) -> Any:
    """Equal for two arrangements of a blueprint whose traced steps differ only in the sizes of mesh axes."""
    layout, step = arrangement.layout, arrangement.step
    specs = [(a.spec, a.memory) for a in (*layout.arrays.values(), *arrangement.inputs.values())]
    # Where a `split` lands on a module's output depends on the sizes.
    by_size = any(rule.split or rule.min_size for rule in step.rules.activations.values())
    mesh = tuple(size if by_size else size > 1 for size in layout.mesh.values())
    return tuple(specs), mesh, repr(step.rules), repr(step.train)


def outline(shape: Sequence[int]) -> tuple[int, ...]:
    """What is left of a shape whatever the transposes."""
    return tuple(sorted(size for size in shape if size != 1))
