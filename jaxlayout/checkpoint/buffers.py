"""Memory that is lent again and again, since the kernel is slower to clear new pages than we to fill them."""

import contextlib
import math
import mmap
import threading
from collections.abc import Iterator

import numpy as np

from jaxlayout.checkpoint.boxes import Shape

_LEAST_BYTES = 1 << 20


class Buffers:
    """Safe to share between threads. Beside what is lent, it holds at most `idle_bytes`."""

    def __init__(self, idle_bytes: int) -> None:
        self._idle_bytes, self._lock = idle_bytes, threading.Lock()
        self._idle: list[np.ndarray] = []

    @contextlib.contextmanager
    def lend(self, shape: Shape, dtype: np.dtype) -> Iterator[np.ndarray]:
        """A large array begins on a page, so that a disk can take it without a copy."""
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES:
            yield np.empty(shape, dtype)
            return
        buffer = self._take(size)
        yield buffer.view(dtype).reshape(shape)
        if size <= self._idle_bytes:
            self._keep(buffer)

    def _take(self, size: int) -> np.ndarray:
        with self._lock:
            for number, buffer in enumerate(self._idle):
                if buffer.size == size:
                    return self._idle.pop(number)
        fresh = np.empty(size + mmap.PAGESIZE, np.uint8)
        return fresh[-fresh.ctypes.data % mmap.PAGESIZE :][:size]

    def _keep(self, buffer: np.ndarray) -> None:
        with self._lock:
            self._idle.append(buffer)
            while sum(idle.size for idle in self._idle) > self._idle_bytes:
                del self._idle[0]
