"""Streams arrays in bounded memory: blocks that read few chunks twice, and threads to work through them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

from jaxlayout.checkpoint import boxes
from jaxlayout.checkpoint.boxes import Shape
from jaxlayout.progress import note_progress

DEFAULT_MEMORY = 512 << 20
_SMALL_BLOCK = 32 << 20
T = TypeVar("T")


@dataclass(frozen=True)
class Blocks:
    shape: Shape
    cost: int
    """The most bytes held while one block is read."""


def output_chunk(shape: Shape, shard: Shape, stored: Shape, itemsize: int) -> Shape:
    """The new chunks of an array that now has the chunks `stored`, and will have the shards `shard`."""
    limit = boxes.CHUNK_BYTES

    def size(block: Iterable[int]) -> int:
        return math.prod(map(min, block, shape)) * itemsize

    chunk = boxes.chunk_shape(shape, shard, itemsize, limit)
    if size(chunk) > 2 * limit:  # No divisor fits, so a shard's edge has to cut a chunk.
        return boxes.chunk_shape(shard, shard, itemsize, limit)
    # From columns to rows, each new chunk would need every stored one. Cut along the stored grid too.
    nested = boxes.chunk_shape(shape, tuple(map(math.gcd, shard, stored)), itemsize, limit)
    crossing = size(map(math.lcm, chunk, stored)) > max(size(stored), 8 * limit)
    return nested if crossing and limit // 32 <= size(nested) <= 2 * limit else chunk


def plan_blocks(
    shape: Shape, unit: Shape, chunks: Sequence[Shape], chunk_bytes: int, itemsize: int, memory: int
) -> Blocks:
    """Blocks made of whole `unit`s, for reading an array that is stored in each of the grids `chunks`.

    Decoding a chunk of `chunk_bytes` takes twice that, however little of it is wanted.
    """
    counts = boxes.grid(shape, unit)
    sizes = [[chunk[dimension] for chunk in chunks] for dimension in range(len(shape))]

    def blocks(units: Sequence[int]) -> Blocks:
        block = tuple(
            max(min(n, count), 1) * size for n, count, size in zip(units, counts, unit, strict=True)
        )
        size = math.prod(map(min, block, shape)) * itemsize
        # A block that lies within one chunk is filled after the chunk's stored form has been freed.
        within = len(chunks) == 1 and all(
            c >= n or c % b == 0 for c, b, n in zip(chunks[0], block, shape, strict=True)
        )
        return Blocks(block, chunk_bytes + max(chunk_bytes, size) if within else 2 * chunk_bytes + size)

    limit = max(memory, 2 * chunk_bytes + _SMALL_BLOCK)
    aligned = blocks([math.lcm(size, *stored) // size for size, stored in zip(unit, sizes, strict=True)])
    if aligned.cost <= limit:
        return aligned
    units = [
        min(math.ceil(max(stored) / size), count)
        for size, stored, count in zip(unit, sizes, counts, strict=True)
    ]
    for dimension in range(len(shape)):
        while units[dimension] > 1 and blocks(units).cost > limit:
            units[dimension] = math.ceil(units[dimension] / 2)
    return blocks(units)


def run(jobs: Iterable[tuple[int, Callable[[], T]]], memory: int, threads: int) -> Iterator[T]:
    """Yields results as they come. Each job states its bytes; one that needs more than `memory` runs alone.

    After a failure, no further job starts, and none is still running when the error is raised.
    """
    running: dict[Future[T], int] = {}
    with ThreadPoolExecutor(threads, thread_name_prefix="jaxlayout-checkpoint") as pool:
        for cost, job in jobs:
            while running and (len(running) == threads or sum(running.values()) + cost > memory):
                yield from _finished(running)
            try:
                running[pool.submit(job)] = cost
            except RuntimeError:  # Python is exiting and lends no more threads, but a save must still finish.
                yield job()
        while running:
            yield from _finished(running)


def run_all(jobs: Iterable[tuple[int, Callable[[], object]]], memory: int, threads: int) -> None:
    for _ in run(jobs, memory, threads):
        pass


def _finished(running: dict[Future[T], int]) -> Iterator[T]:
    for future in wait(running, return_when=FIRST_COMPLETED).done:
        del running[future]
        note_progress()
        yield future.result()
