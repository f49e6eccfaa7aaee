"""Which blocks each pipeline stage holds, when it works on what, and so where their arrays lie."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxlayout.layout.folding import natural_order
from jaxlayout.layout.patterns import matches

AXIS = "stage"


@dataclass(frozen=True)
class Blocks:
    paths: Sequence[str]
    """The modules, in the order of their calls."""
    depth: int
    stacked: bool
    """Whether they run in a scan, over the first dimension of their arrays."""

    @classmethod
    def guess(cls, patterns: Sequence[str], shapes: dict[str, tuple[int, ...]]) -> "Blocks | None":
        """From the paths of a model's arrays, where there is no model to trace."""
        owners = {path: next((p for p in _parents(path) if matches(patterns, p)), None) for path in shapes}
        paths = sorted(set(filter(None, owners.values())), key=natural_order)
        if len(paths) != 1:
            return cls(paths, len(paths), False) if paths else None
        depths = Counter(shapes[path][0] for path, owner in owners.items() if owner and shapes[path])
        return cls(paths, depths.most_common(1)[0][0], True) if depths else None

    def holding(self, names: Iterable[str]) -> int | None:
        """The one block that an array with these paths belongs to. A tie to anything else leaves it none."""
        found = {
            next((self.paths.index(p) for p in _parents(name) if p in self.paths), None) for name in names
        }
        return found.pop() if len(found) == 1 else None


@dataclass(frozen=True)
class Stages:
    blocks: Blocks
    count: int
    chunks: int

    @functools.cached_property
    def table(self) -> np.ndarray:
        """The block in each slot, by stage, chunk and place in the chunk. An empty slot has -1.

        A stack fills the slots from the start, which is how the compiler splits a size that it cannot divide.
        """
        runs, depth = self.count * self.chunks, self.blocks.depth
        shape = (self.count, self.chunks, math.ceil(depth / runs))
        if self.blocks.stacked:
            filled = np.arange(math.prod(shape)).reshape(shape) < depth
        else:
            sizes = depth // runs + (np.arange(runs) < depth % runs)
            filled = np.arange(shape[2]) < sizes.reshape(self.chunks, self.count).T[..., None]
        in_order = filled.swapaxes(0, 1)
        return np.where(in_order, in_order.cumsum().reshape(in_order.shape) - 1, -1).swapaxes(0, 1)

    @property
    def is_plain(self) -> bool:
        """Whether a stack is simply split along its first dimension."""
        return self.chunks == 1 and self.blocks.depth % self.count == 0

    def timetable(self, micro_batches: int) -> tuple[np.ndarray, np.ndarray]:
        """By tick and stage, the micro-batch that it works on, or -1, and the chunk.

        Micro-batches go round in groups of one for each stage, so that none has to wait between chunks.
        """
        lap = self.count * self.chunks
        groups, rest = divmod(micro_batches - 1, self.count)
        time = np.arange(groups * lap + rest + lap)[:, None] - np.arange(self.count)
        micro = time // lap * self.count + time % self.count
        return np.where((time >= 0) & (micro < micro_batches), micro, -1), time // self.count % self.chunks

    def bubble(self, micro_batches: int) -> float:
        """The share of a step that a stage idles."""
        return float((self.timetable(micro_batches)[0] < 0).mean())

    def stage_of(self, block: int) -> int:
        return int(np.argwhere(self.table == block)[0, 0])

    def held(self, stage: int) -> list[int]:
        return [block for block in self.table[stage].ravel().tolist() if block >= 0]


def _parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]
