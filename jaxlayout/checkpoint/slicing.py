"""Reads part of one stored array, touching only the chunks that hold it."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxlayout.checkpoint import workers
from jaxlayout.checkpoint.blocks import DEFAULT_MEMORY
from jaxlayout.checkpoint.contents import StoredArray
from jaxlayout.checkpoint.indexing import Selection, parse_index, select
from jaxlayout.checkpoint.reader import Reader
from jaxlayout.checkpoint.storage import PathLike
from jaxlayout.checkpoint.stored import Stored, open_checkpoint
from jaxlayout.errors import UserError, nearest


def read_slice(checkpoint: PathLike, expression: str) -> np.ndarray:
    """The part of an array that `expression` names, as in "params/embed[0, :8]". A key gives its raw data."""
    stored = open_checkpoint(checkpoint)
    array, index = _split(stored, expression.strip())
    try:
        selection = select(parse_index(index), array.shape, array.data_shape[len(array.shape) :])
        return _read(Reader(stored), array, selection)
    except MemoryError:
        raise UserError("The slice does not fit in this machine's memory. Read it in parts.") from None
    except ValueError as error:  # NumPy's own limits, such as 64 dimensions.
        raise UserError(f"NumPy cannot hold this slice: {error}") from None


def _split(stored: Stored, expression: str) -> tuple[StoredArray, str]:
    """A path may hold brackets itself, so the longest stored one that fits is taken."""
    for path in sorted(stored.arrays, key=len, reverse=True):
        index = expression[len(path) :].lstrip()
        if expression.startswith(path) and index[:1] in ("", "["):
            return stored.arrays[path], index or "[...]"
    path = expression.partition("[")[0][:200]
    close = ", ".join(nearest(path, stored.arrays, 3)) or "none"
    raise UserError(f"{stored.path} has no array {path}. The nearest are: {close}.")


def _read(reader: Reader, array: StoredArray, selection: Selection) -> np.ndarray:
    count = math.prod(selection.points_shape)
    result = np.empty((count, *map(len, selection.ranges.values())), array.data_dtype)
    order = [*selection.points, *selection.ranges]

    def fill(rows: np.ndarray, runs: tuple[tuple[range, slice], ...]) -> None:
        points = [indices[rows] for indices in selection.points.values()]
        spans = [(int(at.min()), int(at.max()) + 1) for at in points]
        spans += [(min(run[0], run[-1]), max(run[0], run[-1]) + 1) for run, _ in runs]
        box = tuple(spans[order.index(dimension)] for dimension in range(len(order)))
        data = reader.read(array.path, box).transpose(order)
        index: Any = (*(at - at.min() for at in points), *(slice(None, None, run.step) for run, _ in runs))
        places: Any = (rows, *(place for _, place in runs))
        result[places] = data[index]

    runs = [list(_runs(indices, array.chunk[dim])) for dim, indices in selection.ranges.items()]
    jobs = (
        (3 * array.chunk_bytes, partial(fill, rows, run))
        for rows in _rows_by_chunk(selection, array)
        for run in itertools.product(*runs)
    )
    workers.run_all(jobs if result.size else (), DEFAULT_MEMORY, threads=4)
    rank, at = len(selection.points_shape), selection.points_at
    result = result.reshape(selection.points_shape + selection.sliced_shape)
    return np.moveaxis(result, range(rank), range(at, at + rank))


def _runs(indices: range, chunk: int) -> Iterator[tuple[range, slice]]:
    """Cuts a range where it crosses chunks. Yields each part, and where that lies in the range."""
    start = 0
    while start < len(indices):
        first = indices[start] // chunk * chunk
        end = first + chunk if indices.step > 0 else first - 1
        place = slice(start, start + len(range(indices[start], end, indices.step)))
        yield indices[place], place
        start = place.stop


def _rows_by_chunk(selection: Selection, array: StoredArray) -> list[np.ndarray]:
    """The numbers of the points, grouped by the chunks that they lie in."""
    cells = np.zeros(math.prod(selection.points_shape), np.int64)
    for dimension, indices in selection.points.items():
        cells = cells * array.data_shape[dimension] + indices // array.chunk[dimension]
    rows = np.argsort(cells)
    return np.split(rows, np.flatnonzero(np.diff(cells[rows])) + 1)
