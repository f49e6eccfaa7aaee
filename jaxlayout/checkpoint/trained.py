"""A checkpoint's parameters as the trained model has them: averaged, and with their adapters."""

from typing import Any

import numpy as np

from jaxlayout.checkpoint import boxes
from jaxlayout.checkpoint.boxes import Box
from jaxlayout.checkpoint.format.reader import Reader, Stored
from jaxlayout.config.parse import parse
from jaxlayout.config.schema import LoraConfig
from jaxlayout.errors import UserError
from jaxlayout.layout.groups import adapters_of, average_of
from jaxlayout.layout.record import Placement


def lora_of(stored: Stored) -> LoraConfig:
    """The `train.lora` of the run that wrote it."""
    run = stored.run if isinstance(stored.run, dict) else {}
    return parse(LoraConfig, (run.get("train") or {}).get("lora"), f"{stored.path}: train.lora")


def stored_adapters(stored: Stored, path: str) -> list[Placement]:
    """A weight's A and B, or neither."""
    arrays = stored.layout.arrays if stored.layout and path.startswith("params/") else {}
    found = [arrays[adapter] for adapter in adapters_of(path) if adapter in arrays]
    if len(found) == 1:
        raise UserError(f"{stored.path} has only half of the adapter of {path}. Use one with all of lora/.")
    return found


def product_subscripts(adapters: list[Placement], a: Any, b: Any) -> list[Any]:
    """The arguments of an `einsum` that gives A B in the shape of their weight."""
    rank = len({dim for adapter in adapters for dim in adapter.parent_dims}) - 1
    first, second = ([rank if dim is None else dim for dim in adapter.parent_dims] for adapter in adapters)
    return [a, first, b, second, list(range(rank))]


class TrainedReader(Reader):
    """Reads an array's average in its place where the run kept one, and adds a weight's adapter to it."""

    def read(self, path: str, box: Box | None = None) -> np.ndarray:
        average = average_of(path)
        values = super().read(average if average in self.stored.arrays else path, box)
        if not (adapters := stored_adapters(self.stored, path)):
            return values
        box = box or boxes.whole(values.shape)
        parts = (
            self.read(
                a.path,
                tuple((0, n) if d is None else box[d] for d, n in zip(a.parent_dims, a.shape, strict=True)),
            )
            for a in adapters
        )
        change = np.einsum(
            *product_subscripts(adapters, *(p.astype(np.float32) for p in parts)), optimize=True
        )
        return values.astype(np.float32) + lora_of(self.stored).scale * change
