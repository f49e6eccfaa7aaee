"""Runs the traced initialiser. Its like parts are compiled once, since each random draw compiles slowly."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxlayout.progress import note_progress
from jaxlayout.trace.graph import Graph, Op, Value, read
from jaxlayout.trace.likeness import exact_key
from jaxlayout.trace.pieces import in_pieces
from jaxlayout.trace.replay import replay

Compile = Callable[..., Callable[..., Any]]
"""Takes a function, a list of its arguments, and options of `jax.jit`."""


def initialised_in_pieces(
    traced: jax.stages.Traced,
    arguments: Sequence[Any],
    shardings: Any,
    compile_keys: Compile,
    compile_piece: Compile,
) -> Any:
    """The results of `traced` in their `shardings`, or None where it is best compiled whole.

    Its first argument has the seeds.
    """
    graph, placed = read(traced.jaxpr, bodies=False), jax.tree.leaves(shardings)
    cut = in_pieces(graph, graph.inputs[: len(jax.tree.leaves(arguments[0]))], placed)
    if cut is None:
        return None
    key_ops, pieces = cut
    arrays = dict(zip(graph.inputs, jax.tree.leaves(arguments), strict=True))
    _make_keys(key_ops, arrays, compile_keys)

    taken = zip(graph.inputs, jax.tree.leaves(traced.args_info), strict=True)
    donated = {value for value, info in taken if info.donated}
    results: dict[int, jax.Array] = {}
    for piece in pieces:
        values, places = piece.calls[0]
        donate = tuple(place for place, value in enumerate(values) if value in donated)
        first, outputs = [arrays[value] for value in values], [placed[place] for place in places]
        program = compile_piece(_function(piece.graph), first, out_shardings=outputs, donate_argnums=donate)
        for values, places in piece.calls:
            # Waiting bounds the temporaries, and the queue.
            made = jax.block_until_ready(program(*(arrays[value] for value in values)))
            results.update(zip(places, made, strict=True))
            note_progress()
    return jax.tree.unflatten(jax.tree.structure(shardings), [results[place] for place in sorted(results)])


def _make_keys(ops: list[Op], arrays: dict[Value, Any], compile_keys: Compile) -> None:
    programs: dict[Hashable, Callable[..., Any]] = {}
    for op in ops:
        operands = [arrays.get(value, value.constant) for value in op.inputs]
        kind = (exact_key(op), *map(jax.typeof, operands))
        if kind not in programs:
            programs[kind] = compile_keys(_function(Graph(op.inputs, [op], op.outputs)), operands)
        arrays.update(zip(op.outputs, programs[kind](*operands), strict=True))


def _function(graph: Graph) -> Callable[..., list[Any]]:
    def initial_state(*arrays: Any) -> list[Any]:
        return replay(graph, arrays)

    return initial_state
