"""The batches that the optimizer turns down, for which a loss that is not finite does not stop the run."""

from typing import Any

import numpy as np

from jaxlayout.adapters.interface import Arrays
from jaxlayout.errors import log
from jaxlayout.step.update import SKIPPED

_PATIENCE = 10
"""Losses in a row that may not be finite, under a guard that would itself go on for ever."""


class Skips:
    def __init__(self, limited: bool) -> None:
        """`limited`: the optimizer has a limit of its own, as `apply_if_finite` has."""
        self._limited, self._count = limited, 0
        self._in_a_row: Any = 0

    def excuse(self, step: int, metrics: Arrays, finite: np.ndarray) -> np.ndarray:
        """Whether each member may go on, given whether its loss was finite."""
        skipped = np.asarray(metrics.get(SKIPPED, 0)) > 0
        self._in_a_row = np.where(finite, 0, self._in_a_row + 1)
        excused = skipped & (self._limited | (self._in_a_row <= _PATIENCE))
        if excused.any():
            self._count += 1
            if self._count.bit_count() == 1:
                log.warning(f"The optimizer skipped the batch of step {step} ({self._count} skipped so far).")
        return finite | excused
