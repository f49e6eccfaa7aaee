"""Cuts an initialiser into pieces, so that those which are alike can share one compiled program.

Keys are made first, one operation at a time, which is exact. All that follows from a key stays in one piece
with its constants, so that the compiler simplifies and rounds it as it would in the whole.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayout.trace.graph import Graph, Op, Value, free, leaders, needed
from jaxlayout.trace.likeness import constant_key, exact_key

_WORTH_A_PROGRAM = 4
"""The fewest pieces that are alike, and take longer to compile together than a program takes by itself."""
_MOST_KEYS = 1 << 16
"""In one array that every device holds whole."""


@dataclass
class Piece:
    graph: Graph
    calls: list[tuple[list[Value], list[int]]]
    """Each call's arguments, and the places of its results among those of the whole."""


@dataclass
class _Part:
    """Results that share no key and no work with any other."""

    places: list[int] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    keys: dict[Value, None] = field(default_factory=dict)


def in_pieces(
    graph: Graph, seeds: Collection[Value], kinds: Sequence[Hashable]
) -> tuple[list[Op], list[Piece]] | None:
    """The operations that make keys from the `seeds`, and the rest. None where no random draw repeats.

    `graph` is read without bodies. Two results can be alike only if their `kinds` are equal.
    """
    if any(op.eqn.effects for op in graph.ops):
        return None
    ops = needed(graph.ops, graph.outputs)
    keys = {value for value in _exact(ops, seeds) if jnp.issubdtype(value.dtype, jax.dtypes.prng_key)}
    graph = _with_each_key_once(replace(graph, ops=ops), keys)
    makers = {v: (place, op) for place, op in enumerate(graph.ops) for v in op.outputs if v not in keys}
    drawing = _cone(graph.outputs, makers)
    numbers = _numbered(drawing)

    alike: dict[Hashable, list[_Part]] = defaultdict(list)
    for part in _parts(drawing, graph.outputs, keys, numbers):
        results = [graph.outputs[place] for place in part.places]
        alike[_form(part, results, numbers), *(kinds[place] for place in part.places)].append(part)
    if not any(len(parts) >= _WORTH_A_PROGRAM and parts[0].keys for parts in alike.values()):
        return None

    # One program makes one part of each form that occurs equally often.
    rounds: dict[int, list[list[_Part]]] = defaultdict(list)
    for parts in alike.values():
        for calls in [parts] if len(parts) >= _WORTH_A_PROGRAM else ([part] for part in parts):
            rounds[len(calls)].append(calls)
    pieces = [_piece(list(zip(*each, strict=True)), graph, makers) for each in rounds.values()]
    used = [value for piece in pieces for arguments, _ in piece.calls for value in arguments]
    return [general for op in needed(ops, keys.intersection(used)) for general in _general(op)], pieces


def _exact(ops: list[Op], seeds: Collection[Value]) -> set[Value]:
    """The few keys and whole numbers that come from the seeds, with only constants beside them."""

    def is_whole(value: Value) -> bool:
        return value.size <= _MOST_KEYS and not jnp.issubdtype(value.dtype, jnp.inexact)

    seeded, fixed = set(seeds), set[Value]()
    for op in ops:
        varying = [value for value in op.inputs if value not in fixed and value.constant is None]
        if seeded.issuperset(varying) and all(map(is_whole, op.outputs)):
            (seeded if varying else fixed).update(op.outputs)
    return seeded


def _cone(results: Iterable[Value], makers: dict[Value, tuple[int, Op]]) -> list[Op]:
    found: dict[int, Op] = {}
    pending = list(results)
    while pending:
        if (maker := makers.get(pending.pop())) and maker[0] not in found:
            found[maker[0]] = maker[1]
            pending += maker[1].inputs
    return [found[place] for place in sorted(found)]


def _numbered(ops: list[Op], known: Sequence[Value] = ()) -> dict[Value, int]:
    """What is computed from constants and `known` values alone. What is computed alike has one number."""
    seen: dict[Hashable, int] = {value: number for number, value in enumerate(known)}
    numbers = {value: seen[value] for value in known}
    for op in ops:
        if all(value in numbers or value.constant is not None for value in op.inputs):
            key = (exact_key(op), *(numbers[v] if v in numbers else constant_key(v) for v in op.inputs))
            numbers |= {v: seen.setdefault((key, place), len(seen)) for place, v in enumerate(op.outputs)}
    return numbers


def _with_each_key_once(graph: Graph, keys: Collection[Value]) -> Graph:
    """The compiler, too, would see that a key is made twice, and merge what is drawn from it."""
    numbers, firsts = _numbered(graph.ops, graph.inputs), dict[int, Value]()
    same = {value: firsts.setdefault(number, value) for value, number in numbers.items() if value in keys}
    ops = [replace(op, inputs=[same.get(value, value) for value in op.inputs]) for op in graph.ops]
    return Graph(graph.inputs, ops, [same.get(value, value) for value in graph.outputs])


def _parts(ops: list[Op], results: list[Value], keys: set[Value], fixed: Collection[Value]) -> list[_Part]:
    """Constants join nothing: each part makes them for itself."""

    def joins(value: Value) -> bool:
        return value not in fixed and value.constant is None

    ops = [op for op in ops if op.outputs[0] not in fixed]
    leader = leaders(ops, joins)
    parts: dict[Value | int, _Part] = defaultdict(_Part)
    for op in ops:
        part = parts[leader(op.outputs[0])]
        part.ops.append(op)
        part.keys |= dict.fromkeys(filter(keys.__contains__, op.inputs))
    for place, value in enumerate(results):
        part = parts[leader(value) if joins(value) else place]
        part.places.append(place)
        part.keys |= dict.fromkeys({value} & keys)
    return list(parts.values())


def _form(part: _Part, results: list[Value], numbers: dict[Value, int]) -> Hashable:
    """A part that reads an argument other than a seed is like no other."""
    names: dict[Value, Hashable] = {key: (n, key.shape, key.dtype) for n, key in enumerate(part.keys)}
    names |= {v: (n, place) for n, op in enumerate(part.ops) for place, v in enumerate(op.outputs)}

    def name(value: Value) -> Hashable:
        return names[value] if value in names else numbers[value] if value in numbers else constant_key(value)

    return *((exact_key(op), *map(name, op.inputs)) for op in part.ops), *map(name, results)


def _piece(calls: list[tuple[_Part, ...]], whole: Graph, makers: dict[Value, tuple[int, Op]]) -> Piece:
    places = [[place for part in parts for place in part.places] for parts in calls]
    outputs = [whole.outputs[place] for place in places[0]]
    ops = _cone(outputs, makers)
    read = set(free(ops, outputs))
    others = [value for value in whole.inputs if value in read]
    arguments = [[*(key for part in parts for key in part.keys), *others] for parts in calls]
    return Piece(Graph(arguments[0], ops, outputs), list(zip(arguments, places, strict=True)))


def _general(op: Op) -> Iterator[Op]:
    """Takes each key of a split by an operand's index, or each would be compiled by itself."""
    if op.name == "slice" and set(op.params["strides"] or ()) <= {1}:
        yield _taking(op, op.outputs[0], op.params["start_indices"], op.outputs[0].shape)
    elif op.name in ("split", "unstack"):
        dim, shape = op.params["axis"], op.inputs[0].shape
        sizes = op.params.get("sizes") or [1] * len(op.outputs)
        for value, start, size in zip(op.outputs, itertools.accumulate([0, *sizes]), sizes, strict=False):
            starts = [start * (d == dim) for d in range(len(shape))]
            yield _taking(op, value, starts, (*shape[:dim], size, *shape[dim + 1 :]))
    else:
        yield op


def _taking(op: Op, result: Value, starts: Sequence[int], sizes: tuple[int, ...]) -> Op:
    def run(array: Any, starts: Any) -> list[Any]:
        return [jax.lax.dynamic_slice(array, list(starts), sizes).reshape(result.shape)]

    indices = np.array(starts, np.int32)
    inputs, params = [op.inputs[0], Value.of(indices, indices)], {"sizes": sizes, "shape": result.shape}
    return replace(op, name="dynamic_slice", inputs=inputs, outputs=[result], params=params, run=run)
