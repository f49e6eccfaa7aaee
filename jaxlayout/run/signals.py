"""Hears SIGTERM and Ctrl-C at once, even while the main thread compiles or waits for a device."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_restorers: list[Callable[[], None]] = []
_masks = threading.local()


@contextlib.contextmanager
def on_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle(number)` from a thread of its own. Only the main thread can arrange that."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def listen() -> None:
        with open(reading, "rb", buffering=0) as pipe:
            while byte := pipe.read(1):
                if byte[0] in _SIGNALS:
                    handle(byte[0])

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(wakeup)
        os.close(writing)

    wakeup = signal.set_wakeup_fd(writing)
    handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}
    _restorers.append(restore)
    threading.Thread(target=listen, name="jaxlayout-signals", daemon=True).start()
    try:
        yield
    finally:
        if restore in _restorers:
            _restorers.pop()()


def _hold() -> None:
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS if _restorers else ())


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


def _forget() -> None:
    while _restorers:
        _restorers.pop()()
    _release()


# A data source's pool of forked workers ends them with SIGTERM, which must end them and not the run.
os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_forget)
