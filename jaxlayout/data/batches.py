"""A step's batch: a function of the seed and the step, and of nothing that came before."""

from collections.abc import Iterable
from typing import Any

import numpy as np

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
from jaxlayout.data.shuffle import shuffled
from jaxlayout.data.table import Table
from jaxlayout.errors import UserError


class Batches:
    """Batches from anything with `__len__` and `__getitem__` whose items are dicts of arrays."""

    def __init__(self, source: Any, batch_size: int, seed: int) -> None:
        self.source = source
        self.batch_size = batch_size
        self.seed = int(seed)
        self.examples = count_examples(source)
        first = as_arrays(source[0], "Data item 0")
        self.fields: dict[str, Field] = {name: (a.shape, held_dtype(a.dtype)) for name, a in first.items()}
        self._usual = [(name, array.shape, array.dtype) for name, array in first.items()]

    def indices(self, step: int) -> np.ndarray:
        """The examples of a step, counted from 0. Each epoch has each once; a batch may span epochs."""
        places = int(step) * self.batch_size + np.arange(self.batch_size, dtype=np.int64)
        return shuffled(places, self.examples, self.seed)

    def read(self, indices: Iterable[int] | np.ndarray) -> Item:
        """The items at `indices`, stacked, in the shapes and dtypes of `fields`."""
        wanted = [int(index) for index in indices]
        if not wanted:
            return {name: np.empty((0, *shape), dtype) for name, (shape, dtype) in self.fields.items()}
        if isinstance(self.source, Table):
            stacked = self.source.rows(wanted)
        else:
            found = zip(fetch(self.source, wanted), wanted, strict=True)
            items = [item if self._is_usual(item) else self._checked(item, index) for item, index in found]
            stacked = {name: np.array([item[name] for item in items]) for name in self.fields}
        return {name: narrow(stacked[name], dtype, name, wanted) for name, (_, dtype) in self.fields.items()}

    def _is_usual(self, item: Any) -> bool:
        """NumPy arrays just like item 0's. Telling so takes a fraction of the full check's time."""
        return type(item) is dict and self._usual == [
            type(array) is np.ndarray and (name, array.shape, array.dtype) for name, array in item.items()
        ]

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
