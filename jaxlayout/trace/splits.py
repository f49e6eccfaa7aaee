"""Spreads the specs of a step's inputs and constraints over all its values, much as the compiler does."""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from jaxlayout.layout.record import as_spec
from jaxlayout.trace.dimensions import Labels, labels
from jaxlayout.trace.graph import Graph, Op, Value


class Factor(NamedTuple):
    """A prime factor of a mesh axis. A reshape can share one axis out over several dimensions."""

    axis: str
    place: int
    size: int


Split = tuple[tuple[Factor, ...], ...]
"""The factors that split each dimension, outermost first."""


def parts(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


@functools.cache
def factors_of(axis: str, size: int) -> tuple[Factor, ...]:
    found: list[Factor] = []
    prime = 2
    while size > 1:
        if size % prime:
            prime = prime + 1 if prime * prime < size else size
        else:
            found.append(Factor(axis, len(found), prime))
            size //= prime
    return tuple(found)


def split_of(spec: Any, rank: int, mesh: Mapping[str, int]) -> Split:
    """From one of JAX's partition specs."""
    named = as_spec(spec, rank)
    return tuple(tuple(f for axis in axes for f in factors_of(axis, mesh[axis])) for axes in named)


@functools.lru_cache(maxsize=4096)
def reshaped(split: Split, old: tuple[int, ...], new: tuple[int, ...]) -> Split:
    """The factors that stay valid, where they fall after a reshape."""
    result: list[list[Factor]] = [[] for _ in new]
    for dim, factors in enumerate(split):
        before = math.prod(old[:dim])
        for factor in factors:
            for target, taken in enumerate(result):
                fits = new[target] % (parts(taken) * factor.size) == 0
                if fits and math.prod(new[:target]) * parts(taken) == before:
                    taken.append(factor)
                    break
            before *= factor.size
    return tuple(map(tuple, result))


class Specs:
    """What does not depend on the mesh is worked out once, so that a search can try many."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self.graph, self.inputs = graph, inputs
        self.labels: dict[Op, list[Labels]] = {op: labels(op) for op in graph.ops if op.name != "reshape"}
        self.uses = Counter(value for op in graph.ops for value in op.inputs) + Counter(graph.outputs)
        self._touching: dict[Value, list[Op]] = {value: [] for value in graph.inputs}
        self._before_broadcast: dict[Value, int] = {}
        for op in graph.ops:
            if op.name == "broadcast_in_dim":
                self._before_broadcast[op.outputs[0]] = self._before_broadcast.get(
                    op.inputs[0], op.inputs[0].size
                )
            for value in (*op.inputs, *op.outputs):
                self._touching.setdefault(value, []).append(op)

    def consumer(self, value: Value) -> Op | None:
        """The only operation that reads this value, if one does."""
        last = self._touching[value][-1]
        return last if self.uses[value] == 1 and value in last.inputs else None

    def spread(self, mesh: Mapping[str, int]) -> dict[Value, Split]:
        splits: dict[Value, Split] = {value: ((),) * len(value.shape) for value in self._touching}
        open_dims: dict[Value, Sequence[int]] = {}

        def fix(value: Value, spec: Any) -> None:
            splits[value] = split_of(spec, len(value.shape), mesh)
            open_dims[value] = [dim for dim, e in enumerate(spec) if e is PartitionSpec.UNCONSTRAINED]

        for value, spec in zip(self.graph.inputs, self.inputs, strict=True):
            fix(value, spec)
        for op in self.graph.ops:
            if op.name == "sharding_constraint" and hasattr(op.params["sharding"], "spec"):
                fix(op.outputs[0], op.params["sharding"].spec)
                if op.inputs[0] not in open_dims and self.uses[op.inputs[0]] == 1:
                    fix(op.inputs[0], op.params["sharding"].spec)

        # Broadcasts come last, so that a small mask does not decide how a large array is split.
        broadcasts = {op for op in self.graph.ops if op.name == "broadcast_in_dim"}
        first = {op for value in open_dims for op in self._touching[value]}
        self._settle(first - broadcasts, broadcasts, splits, open_dims)
        self._settle(broadcasts, set(), splits, open_dims)
        return splits

    def _settle(
        self, waiting: set[Op], skipped: set[Op], splits: dict[Value, Split], open_dims: Mapping[Value, Any]
    ) -> None:
        """Sweep forwards and backwards until no split grows."""
        ops = self.graph.ops
        while waiting:
            for op in ops:
                if op not in waiting:
                    continue
                for value, offer in () if op in skipped else self._offers(op, splits):
                    if offer != splits[value]:
                        grown = _grown(splits[value], offer, value.shape, open_dims.get(value))
                        if grown != splits[value]:
                            splits[value] = grown
                            waiting.update(self._touching[value])
                waiting.discard(op)
            ops = ops[::-1]

    def _offers(self, op: Op, splits: Mapping[Value, Split]) -> list[tuple[Value, Split]]:
        if op.name == "reshape":
            pairs = ((op.inputs[0], op.outputs[0]), (op.outputs[0], op.inputs[0]))
            return [(new, reshaped(splits[old], old.shape, new.shape)) for old, new in pairs]
        labelled = list(zip((*op.inputs, *op.outputs), self.labels[op], strict=True))
        agreed: dict[Hashable, tuple[Factor, ...]] = {}
        claims: dict[Hashable, tuple[int, int]] = {}
        for value, names in labelled:
            for name, factors in zip(names, splits[value], strict=True):
                if factors and name is not None:
                    # The value that would cost most to move has its way, and then the finer split.
                    claim = (self._before_broadcast.get(value, value.size), len(factors))
                    if claim > claims.get(name, (0, 0)):
                        agreed[name], claims[name] = factors, claim
        return [(value, tuple(agreed.get(name, ()) for name in names)) for value, names in labelled]


def _grown(split: Split, offer: Split, shape: tuple[int, ...], open_dims: Sequence[int] | None) -> Split:
    grown, used = list(split), {factor for factors in split for factor in factors}
    for dim in range(len(shape)) if open_dims is None else open_dims:
        if offer[dim][: len(split[dim])] == split[dim]:
            for factor in offer[dim][len(split[dim]) :]:
                if factor in used or parts(grown[dim]) * factor.size > shape[dim]:
                    break
                grown[dim] += (factor,)
                used.add(factor)
    return tuple(grown)
