"""Examples as the rows of arrays."""

import numpy as np

from jaxlayout.data.items import Item
from jaxlayout.data.mapped import Mapped
from jaxlayout.data.options import counted


class Table:
    """The rows in `span` of each column. A whole batch is read with one look-up a column."""

    def __init__(self, columns: dict[str, Mapped], span: range) -> None:
        self._columns = columns
        self._span = span
        self.summary = f"{counted(len(span), 'example')} with {', '.join(map(repr, columns))}"

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, index: int) -> Item:
        return {name: column[self._span[index]] for name, column in self._columns.items()}

    def rows(self, indices: list[int]) -> Item:
        places = np.array([self._span[index] for index in indices])
        return {name: column[places] for name, column in self._columns.items()}
