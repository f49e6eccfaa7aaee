"""The config's data, for training and for evaluation."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxlayout.config import targets
from jaxlayout.data.batches import Batches
from jaxlayout.errors import UserError


class Splits:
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
