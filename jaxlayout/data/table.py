"""Examples as the rows of arrays."""

import abc

import numpy as np

from jaxlayout.data.items import Item
from jaxlayout.data.mapped import Mapped
from jaxlayout.data.options import counted


class Rows(abc.ABC):
    """A source that makes a whole batch at once, so that its items need no stacking and no checking."""

    def __init__(self, span: range) -> None:
        self._span = span

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, index: int) -> Item:
        return {name: column[0, ...] for name, column in self.rows([index]).items()}

    def rows(self, indices: list[int]) -> Item:
        return self._at(np.array([self._span[index] for index in indices]))

    @abc.abstractmethod
    def _at(self, places: np.ndarray) -> Item:
        """The stacked examples at these places of the span."""


class Table(Rows):
    """The rows in `span` of each column."""

    def __init__(self, columns: dict[str, Mapped], span: range) -> None:
        super().__init__(span)
        self._columns = columns
        self.summary = f"{counted(len(span), 'example')} with {', '.join(map(repr, columns))}"

    def _at(self, places: np.ndarray) -> Item:
        return {name: column[places] for name, column in self._columns.items()}
