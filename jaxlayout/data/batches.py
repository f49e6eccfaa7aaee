"""A step's batch: a function of the seed and the step, and of nothing that came before."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlayout.data.items import Batch, Item, Stacker, as_arrays, checksum, count_examples, fetch
from jaxlayout.data.rows import Rows
from jaxlayout.data.shuffle import shuffled

_SHUFFLED_AT_ONCE = 4096  # For fewer places, NumPy's cost a call is most of a shuffle's time.
_NOTED = 64


class Batches:
    """Batches from anything with `__len__` and `__getitem__` whose items are dicts of arrays."""

    def __init__(self, source: Any, batch_size: int, seed: int) -> None:
        self.source = source
        self.batch_size = batch_size
        self.seed = int(seed)
        self.examples = count_examples(source)
        self._stacker = Stacker(as_arrays(source[0], "Data item 0"))
        self.fields = self._stacker.fields
        self._steps_at_once = max(1, _SHUFFLED_AT_ONCE // batch_size)
        self._shuffled: tuple[int, np.ndarray] = (-1, np.empty(0))

    def indices(self, step: int) -> np.ndarray:
        """The examples of a step, counted from 0. Each epoch has each once; a batch may span epochs."""
        block, row = divmod(int(step), self._steps_at_once)
        known, steps = self._shuffled
        if known != block:
            count = self._steps_at_once * self.batch_size
            places = block * count + np.arange(count, dtype=np.int64)
            steps = shuffled(places, self.examples, self.seed).reshape(-1, self.batch_size)
            self._shuffled = block, steps
        return steps[row].copy()

    def read(self, indices: Sequence[int] | np.ndarray) -> Item:
        """The items at `indices`, stacked, in the shapes and dtypes of `fields`."""
        wanted = np.asarray(indices).tolist()
        if not wanted:
            return {name: np.empty((0, *shape), dtype) for name, (shape, dtype) in self.fields.items()}
        if isinstance(self.source, Rows):
            return self._stacker.narrowed(self.source.rows(wanted), wanted)
        return self._stacker.stack(fetch(self.source, wanted), wanted)

    def batch(self, step: int, held: np.ndarray) -> Batch:
        """The rows that `held` marks. No others are read."""
        indices = self.indices(step)[held]
        fields = self.read(indices)
        return Batch(fields, indices, lambda: {"seen": _sample(indices, fields)})

    def resume(self, step: int, place: dict[str, Any] | None) -> bool:
        """Whether the examples that `place` noted are still the same."""
        seen = (place or {}).get("seen", [])
        indices = np.array([index for index, _ in seen], np.int64)
        return bool((indices < self.examples).all()) and _sample(indices, self.read(indices)) == seen

    def ending(self, step: int) -> str | None:
        """Epochs follow each other for good."""
        return None


def _sample(indices: np.ndarray, fields: Item) -> list[list[Any]]:
    return [
        [index, checksum({name: rows[row] for name, rows in fields.items()})]
        for row, index in enumerate(indices[:_NOTED].tolist())
    ]
