"""Writes a checkpoint again for another mesh and layout, a block at a time."""

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxlayout.checkpoint import boxes, orbax_format, seal, storage, workers
from jaxlayout.checkpoint.blocks import DEFAULT_MEMORY, Blocks, plan_blocks
from jaxlayout.checkpoint.boxes import Box, Shape
from jaxlayout.checkpoint.contents import Contents, StoredArray
from jaxlayout.checkpoint.reader import Reader
from jaxlayout.checkpoint.relayout import relayout
from jaxlayout.checkpoint.storage import PathLike
from jaxlayout.checkpoint.stored import Stored, open_checkpoint
from jaxlayout.checkpoint.writer import Writer, check_storable
from jaxlayout.errors import UserError, log
from jaxlayout.layout.patterns import selects
from jaxlayout.progress import progress
from jaxlayout.sizes import format_bytes, parse_bytes

_WRITES_A_BLOCK = 3
_SPARE_BYTES = 128 << 20
"""What blocks may take of the 512 MiB that the promise allows beyond the budget."""


def reshard(
    source: PathLike,
    destination: PathLike,
    overrides: Sequence[str] = (),
    *,
    memory: int | str = DEFAULT_MEMORY,
    dtype: str | None = None,
    only: str | Sequence[str] = (),
    member: int | None = None,
) -> None:
    """Writes `source` as the new checkpoint `destination`, chunked for the mesh and layout in `overrides`.

    `only` keeps the stored paths that its patterns select, `dtype` casts floating arrays, and `member` takes
    one model out of an ensemble. The process needs at most `memory` plus 512 MiB.
    """
    budget, target = parse_bytes(memory), storage.absolute(destination)
    only = [only] if isinstance(only, str) else only
    stored = open_checkpoint(source)
    _check_destination(target, [storage.absolute(source), stored.path])
    overrides = [overrides] if isinstance(overrides, str) else overrides
    contents, record = relayout(stored, overrides, dtype, only, member)
    contents, others = _other_files(stored, contents, only)
    check_storable(contents)
    total = sum(array.nbytes for array in contents.arrays.values())
    _check_space(target, total)
    plans = {path: _plan(stored.arrays[path], array, budget) for path, array in contents.arrays.items()}
    _warn_if_over(stored, plans, budget)
    reader = Reader(stored)
    devices = math.prod(record["layout"]["mesh"].values())

    with storage.writing(target):
        staging = storage.stage(target)
        try:
            copier = _Copier(reader, Writer(staging, contents), member)
            with progress("Resharding", total) as advance:
                for count in workers.run(copier.jobs(plans), budget, threads=3):
                    advance(count)
            copied = {name: copier.writer.copy_file(stored.path, name) for name in others}
            copier.writer.commit(target, record, range(devices) if devices <= 64 else None, copied)
        except BaseException:
            storage.abandon(staging)
            raise
    if copier.overflowed:
        paths = ", ".join(sorted(copier.overflowed))
        log.warning(f"Some values are too large for {dtype}, and are no longer finite, in: {paths}.")


def _check_destination(target: Path, sources: Sequence[Path]) -> None:
    def real(path: Path) -> str:
        return os.path.realpath(path) if storage.is_local(path) else str(path)

    with storage.writing(target):
        storage.refuse_if_taken(target)
    if storage.UNFINISHED in target.name:
        raise UserError(f"A name with {storage.UNFINISHED} in it marks an unfinished folder. Choose another.")
    for source in sources:
        if real(target).startswith(f"{real(source).rstrip('/')}/"):
            raise UserError(f"{target} lies inside the source, {source}. Choose a folder outside it.")


def _check_space(target: Path, needed: int) -> None:
    if storage.is_local(target):
        with storage.writing(target):
            storage.clear_attempts(target)
            free = shutil.disk_usage(next(parent for parent in target.parents if parent.exists())).free
        if free < needed:
            raise UserError(
                f"{target} needs {format_bytes(needed)}, and its disk has {format_bytes(free)} free. "
                "Free some space, or write less with --only or --dtype."
            )


def _other_files(stored: Stored, contents: Contents, only: Sequence[str]) -> tuple[Contents, list[str]]:
    """The files to copy as they are, and contents whose header lists no item that is left out."""
    if stored.record:
        names = [name for name in stored.record["bulk"] if name != seal.CHUNKS_FILE]
    else:
        names = list(orbax_format.other_files(stored.path, stored.contents.items))
    tops = {item.partition("/")[0] for item in contents.items}
    tops |= {name.partition("/")[0] for name in names if "/" not in name or not only or selects(only, name)}
    header = orbax_format.header_for(contents.header, tops) if only else contents.header
    return replace(contents, header=header), [name for name in names if name.partition("/")[0] in tops]


def _plan(old: StoredArray, new: StoredArray, budget: int) -> Blocks:
    chunk = old.chunk[len(old.chunk) - len(new.chunk) :]
    writing = min(_WRITES_A_BLOCK * 2 * new.chunk_bytes, 2 * new.nbytes)
    itemsize = old.data_dtype.itemsize
    blocks = plan_blocks(new.data_shape, new.chunk, [chunk], old.chunk_bytes, itemsize, budget - writing)
    return replace(blocks, cost=blocks.cost + writing)


def _warn_if_over(stored: Stored, plans: dict[str, Blocks], budget: int) -> None:
    over = [
        path
        for path, plan in plans.items()
        if stored.arrays[path].chunk_bytes > budget or plan.cost > budget + _SPARE_BYTES
    ]
    if over:
        path = max(over, key=lambda path: plans[path].cost)
        chunk = format_bytes(stored.arrays[path].chunk_bytes)
        more = f" (and {len(over) - 1} more)" if len(over) > 1 else ""
        log.warning(
            f"{path}{more} is stored in chunks of {chunk}, "
            f"and decoding one exceeds the memory budget of {format_bytes(budget)}. "
            f"Going on with the least that works, about {format_bytes(plans[path].cost)}."
        )


class _Copier:
    def __init__(self, reader: Reader, writer: Writer, member: int | None) -> None:
        self.reader, self.writer, self.member = reader, writer, member
        self.overflowed: set[str] = set()

    def jobs(self, plans: dict[str, Blocks]) -> Iterator[tuple[int, Any]]:
        for path, array in self.writer.contents.arrays.items():
            for _, block in boxes.pieces(boxes.whole(array.data_shape), plans[path].shape):
                yield plans[path].cost, partial(self._copy, array, block)

    def _copy(self, array: StoredArray, block: Box) -> int:
        if self.member is None:
            data = self.reader.read(array.path, block)
        else:
            data = self.reader.read(array.path, ((self.member, self.member + 1), *block))[0, ...]
        writes = (
            (0, partial(self._write, array, position, piece, data[boxes.index(piece, block)]))
            for position, piece in boxes.pieces(block, array.chunk)
        )
        workers.run_all(writes, 0, _WRITES_A_BLOCK)
        return data.size * array.data_dtype.itemsize

    def _write(self, array: StoredArray, position: Shape, piece: Box, data: np.ndarray) -> None:
        if data.dtype != array.data_dtype:
            with np.errstate(all="ignore"):
                data, exact = data.astype(array.data_dtype), data
                if (np.isfinite(exact) & ~np.isfinite(data)).any():
                    self.overflowed.add(array.path)
        self.writer.write_chunk(array.path, position, piece, data)
