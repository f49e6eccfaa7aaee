"""A step's batch: a function of the seed and the step, and of nothing that came before."""

import functools
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from jaxlayout.config import targets
from jaxlayout.data.items import (
    Field,
    Item,
    as_arrays,
    check_field,
    count_examples,
    fetch,
    held_dtype,
    narrow,
)
from jaxlayout.data.rows import Rows
from jaxlayout.data.shuffle import shuffled
from jaxlayout.errors import UserError

_SHUFFLED_AT_ONCE = 4096  # For fewer places, NumPy's cost a call is most of a shuffle's time.
_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")


class Batches:
    """Batches from anything with `__len__` and `__getitem__` whose items are dicts of arrays."""

    def __init__(self, source: Any, batch_size: int, seed: int) -> None:
        self.source = source
        self.batch_size = batch_size
        self.seed = int(seed)
        self.examples = count_examples(source)
        first = as_arrays(source[0], "Data item 0")
        self.fields: dict[str, Field] = {name: (a.shape, held_dtype(a.dtype)) for name, a in first.items()}
        self._usual = {name: {(array.shape, array.dtype)} for name, array in first.items()}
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
            stacked = self.source.rows(wanted)
        else:
            items = fetch(self.source, wanted)
            if len(items) != len(wanted) or not self._are_usual(items):
                items = [self._checked(item, index) for item, index in zip(items, wanted, strict=True)]
            stacked = {name: np.array([item[name] for item in items]) for name in self.fields}
        return {name: narrow(stacked[name], dtype, name, wanted) for name, (_, dtype) in self.fields.items()}

    def _are_usual(self, items: list[Any]) -> bool:
        """NumPy arrays just like item 0's. Telling so takes a fraction of the full check's time."""
        if set(map(type, items)) != {dict} or set(map(len, items)) != {len(self._usual)}:
            return False
        for name, usual in self._usual.items():
            column = [item.get(name) for item in items]
            if set(map(type, column)) != {np.ndarray} or set(map(_SHAPE_AND_DTYPE, column)) != usual:
                return False
        return True

    def _checked(self, item: Any, index: int) -> Item:
        label = f"Data item {index}"
        arrays = as_arrays(item, label)
        if arrays.keys() != self.fields.keys():
            name = min(arrays.keys() ^ self.fields.keys())
            difference = f"no field {name!r}, which item 0 has"
            if name in arrays:
                difference = f"a field {name!r}, which item 0 lacks"
            raise UserError(f"{label} has {difference}. Give every item the same fields.")
        for name, field in self.fields.items():
            check_field(arrays[name], field, name, label)
        return arrays


class Splits:
    """The config's data, for training and for evaluation."""

    def __init__(self, node: Mapping[str, Any], batch_size: int, seed: int, evaluates: bool) -> None:
        self._node, self._batch_size, self._evaluates = node, batch_size, evaluates
        self.source = self._source("train")
        if self.source is None:
            raise UserError("data._target_ returned None for split='train'. Only 'eval' may be absent.")
        self.train = Batches(self.source, batch_size, seed)

    @functools.cached_property
    def eval(self) -> Batches | None:
        source = self._source("eval") if self._evaluates else None
        return None if source is None else Batches(source, self._batch_size, seed=0)

    def _source(self, split: str) -> Any:
        return targets.call(targets.bind(self._node, "data", late=("split",)), "data", split=split)
