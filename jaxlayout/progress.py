"""The progress of a long job, on stderr: a bar on a terminal, and a note now and then elsewhere.

All progress is also counted, so that a run that is slow can be told from one that is stuck.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from jaxlayout.errors import log
from jaxlayout.sizes import format_bytes

_SECONDS_A_NOTE = 5
_SECONDS_OF_SILENCE = 10
_noted = 0
_working: list[None] = []


def note_progress() -> None:
    global _noted
    _noted += 1


def noted_progress() -> int:
    """A number that changes for as long as this process gets somewhere."""
    if _working:
        note_progress()
    return _noted


def begin_work() -> None:
    _working.append(None)


def end_work() -> None:
    note_progress()
    with contextlib.suppress(IndexError):
        _working.pop()


@contextlib.contextmanager
def working() -> Iterator[None]:
    """For a long job that cannot tell how far it is, and that waits for no peer."""
    begin_work()
    try:
        yield
    finally:
        end_work()


@contextlib.contextmanager
def announced(action: str) -> Iterator[None]:
    """Names a job that cannot tell how far it is, once it has taken long, and again while it lasts."""
    ended, began = threading.Event(), time.monotonic()

    def announce() -> None:
        while not ended.wait(max(_SECONDS_OF_SILENCE, (time.monotonic() - began) / 4)):
            log.info(f"{action}: {time.monotonic() - began:.0f} s so far")

    threading.Thread(target=announce, name="jaxlayout-progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextlib.contextmanager
def progress(action: str, total: int, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount that is done."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_terminal:
        columns = (
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TransferSpeedColumn() if unit == "bytes" else bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
        )
        with bars.Progress(action, *columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(action, total=total)

            def move(count: int) -> None:
                note_progress()
                bar.advance(task, count)

            yield move
        return
    done, noted = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, noted
        note_progress()
        done += count
        if (count and done == total) or time.monotonic() - noted > _SECONDS_A_NOTE:
            noted = time.monotonic()
            show = format_bytes if unit == "bytes" else "{:,}".format
            log.info(f"{action}: {show(done)} of {show(total)} {unit}".removesuffix(" bytes"))

    yield advance
