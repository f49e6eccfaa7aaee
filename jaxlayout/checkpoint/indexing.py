"""NumPy's index syntax, parsed from text and never evaluated."""

import ast
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlayout.checkpoint.boxes import Shape
from jaxlayout.errors import UserError

_MOST_CHARACTERS = 100_000
_ALLOWED = "Use integers, slices, `...`, None and lists of integers, as in [0, ::2, [1, 3]]."


@dataclass(frozen=True)
class Selection:
    """A checked index. Lists and integers are broadcast into one flat list of points."""

    ranges: dict[int, range]
    """The indices of each sliced dimension."""
    points: dict[int, np.ndarray]
    """For each other dimension, every point's index."""
    points_shape: Shape
    sliced_shape: Shape
    """The sizes that slices and Nones give the result."""
    points_at: int
    """Where NumPy puts the points' dimensions among those."""


def parse_index(text: str) -> list[Any]:
    """The entries of an index that is given with its brackets."""
    if len(text) > _MOST_CHARACTERS:
        raise UserError(f"The index is over {_MOST_CHARACTERS:,} characters long. Read it in parts.")
    try:
        tree = ast.parse(f"array{text}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = None
    if not (isinstance(tree, ast.Subscript) and isinstance(tree.value, ast.Name)):
        raise UserError(f"{text[:80]} is not one index in brackets. {_ALLOWED}")
    return [_entry(node) for node in (tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice])]


def _entry(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant) and (node.value is None or node.value is ...):
        return node.value
    if isinstance(node, ast.Slice):
        parts = (node.lower, node.upper, node.step)
        return slice(*(None if p is None or getattr(p, "value", 0) is None else _integer(p) for p in parts))
    try:
        return np.array(_integers(node), np.int64)
    except OverflowError:
        raise UserError("An index is out of bounds: it does not fit in 64 bits.") from None
    except ValueError:
        raise UserError("A list in the index is ragged, or nested too deeply. Make its rows equal.") from None


def _integers(node: ast.expr) -> Any:
    return [_integers(e) for e in node.elts] if isinstance(node, ast.List | ast.Tuple) else _integer(node)


def _integer(node: ast.expr) -> int:
    sign = 1
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
        sign, node = -1 if isinstance(node.op, ast.USub) else 1, node.operand
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return sign * node.value
    raise UserError(
        f"The index holds something other than an integer, at character {node.col_offset - 4}. {_ALLOWED}"
    )


def select(entries: list[Any], shape: Shape, hidden: Shape = ()) -> Selection:
    """Checks an index against `shape`. Dimensions of the sizes `hidden` follow it, and are taken whole."""
    ellipses = sum(entry is ... for entry in entries)
    if ellipses > 1:
        raise UserError("An index can hold only one ellipsis (`...`).")
    given = sum(entry is not None and entry is not ... for entry in entries)
    if given > len(shape):
        raise UserError(f"Too many indices: {given}, for an array of shape {shape}.")
    listed = [at for at, entry in enumerate(entries) if isinstance(entry, np.ndarray)]
    adjacent = bool(listed) and listed[-1] - listed[0] == len(listed) - 1

    expanded: list[Any] = []
    for entry in entries if ellipses else [*entries, ...]:
        expanded += [slice(None)] * (len(shape) - given) if entry is ... else [entry]
    ranges: dict[int, range] = {}
    points: dict[int, np.ndarray] = {}
    sliced, points_at = [], 0
    for entry in expanded + [slice(None)] * len(hidden):
        dimension = len(ranges) + len(points)
        if entry is None:
            sliced.append(1)
        elif isinstance(entry, slice):
            if entry.step == 0:
                raise UserError(f"The step of the slice for dimension {dimension} cannot be zero.")
            ranges[dimension] = range((shape + hidden)[dimension])[entry]
            sliced.append(len(ranges[dimension]))
        else:
            points[dimension] = _in_bounds(entry, dimension, shape)
            points_at = len(sliced) if adjacent else 0
    try:
        points_shape = np.broadcast_shapes(*(indices.shape for indices in points.values()))
    except (ValueError, RuntimeError):
        shapes = ", ".join(str(indices.shape) for indices in points.values())
        raise UserError(f"The index lists do not broadcast together: their shapes are {shapes}.") from None
    points = {dimension: np.broadcast_to(at, points_shape).ravel() for dimension, at in points.items()}
    return Selection(ranges, points, points_shape, tuple(sliced), points_at)


def _in_bounds(indices: np.ndarray, dimension: int, shape: Shape) -> np.ndarray:
    size = shape[dimension]
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise UserError(f"Index {outside[0]} is out of bounds for dimension {dimension} of shape {shape}.")
    return np.where(indices < 0, indices + size, indices)
