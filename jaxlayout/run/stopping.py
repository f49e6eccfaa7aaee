"""Where a run stops when it is asked to."""

import math
import signal
import threading
from collections.abc import Callable


class Stopped(Exception):
    """A signal ended the run early. The same command resumes it."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.status = 128 + number


class Stop:
    """Every process passes the same gates: one before it writes, then one a step and an evaluation batch.

    So to agree on a gate is to agree on a step, and passing one costs no communication.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        """What asked for the stop, once the run has come to its gate."""
        self.tidy: Callable[[], None] = lambda: None
        """Called where the process is about to end without unwinding."""
        self._lock = threading.Lock()
        self._passed, self._at, self._asked = 0, math.inf, 0

    def reached(self) -> bool:
        """Pass a gate. True at the agreed one and ever after."""
        with self._lock:
            self._passed += 1
            if self._passed >= self._at:
                self.signal = self._asked
        return self.signal is not None

    def request(self, number: int, furthest: Callable[[int], int] = lambda passed: passed) -> None:
        """Stop at the next gate after `furthest(gates passed here)`. None is passed meanwhile."""
        with self._lock:
            if not self._asked:
                self._asked, self._at = number, furthest(self._passed) + 1
