"""Lines of metrics, and the clock behind `seconds_per_step`."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def metrics_line(step: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Plain JSON. An ensemble's metric becomes `member_NAME`, and `NAME` the mean of the finite members."""
    line: dict[str, Any] = {"step": step}
    for name in sorted(metrics, key=lambda name: name != "loss"):
        value = np.asarray(metrics[name], np.float64)
        finite = value[np.isfinite(value)]
        line[name] = float(finite.mean()) if finite.size else None
        if value.ndim:
            line[f"member_{name}"] = [item if math.isfinite(item) else None for item in value.tolist()]
    return line


class StepClock:
    def __init__(self, step: int) -> None:
        self._step, self._since = step, time.perf_counter()

    def seconds_per_step(self, step: int) -> float:
        """Since the last time that this was asked."""
        now = time.perf_counter()
        seconds = (now - self._since) / (step - self._step)
        self._step, self._since = step, now
        return seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began
