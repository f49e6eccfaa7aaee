"""What a checkpoint holds, as plain records."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxlayout.checkpoint.boxes import Shape


@dataclass(frozen=True)
class Node:
    """The place of a value in a stored tree."""

    item: str
    """The tree's folder within the checkpoint, or "" where the checkpoint is one tree."""
    keys: tuple[str | int, ...]
    """A string for each step through a dict, an integer for each step through a list."""
    kind: str
    """Orbax's name for the type of the value."""

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys))

    @property
    def folder(self) -> str:
        return f"{self.item}/{self.name}" if self.item else self.name

    def path(self, prefixed: bool) -> str:
        return "/".join([*[self.item] * prefixed, *map(str, self.keys)])


@dataclass(frozen=True)
class StoredArray:
    """`shape` and `dtype` are what a program sees. For a typed key, the stored data has more dimensions."""

    path: str
    node: Node
    shape: Shape
    dtype: str
    data_shape: Shape
    data_dtype: np.dtype
    chunk: Shape
    key_impl: str | None = None
    custom_key: bool = False
    mesh: dict[str, int] = field(default_factory=dict)
    spec: tuple[tuple[str, ...], ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.data_shape) * self.data_dtype.itemsize

    @property
    def itemsize(self) -> int:
        return math.prod(self.data_shape[len(self.shape) :]) * self.data_dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.data_dtype.itemsize


@dataclass
class Contents:
    """Every mapping but `items` is keyed by path."""

    arrays: dict[str, StoredArray] = field(default_factory=dict)
    strings: dict[str, tuple[Node, str]] = field(default_factory=dict)
    empties: dict[str, Node] = field(default_factory=dict)
    items: dict[str, Any] = field(default_factory=dict)
    """The folder of each tree, and the custom metadata that its writer attached."""
    prefixed: bool = False
    """Whether paths begin with their item's name."""
    header: dict[str, Any] | None = None
    """Orbax's metadata on the checkpoint as a whole."""
    packed: bool = False
    """Whether the arrays lie in an OCDBT database, and not in a file for each chunk."""
    gaps_are_zeros: bool = False
    """Old versions of Orbax left out chunks of zeros, so there a lost chunk cannot be told from one."""

    def nodes(self) -> dict[str, Node]:
        arrays = {path: array.node for path, array in self.arrays.items()}
        return arrays | {path: node for path, (node, _) in self.strings.items()} | self.empties
