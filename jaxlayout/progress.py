"""The progress of a long job on files, on stderr: a bar on a terminal, and a note now and then elsewhere."""

import contextlib
import time
from collections.abc import Callable, Iterator

from jaxlayout.errors import log
from jaxlayout.sizes import format_bytes

_SECONDS_A_NOTE = 5


@contextlib.contextmanager
def progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of bytes done."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_terminal:
        columns = (
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
        )
        with bars.Progress(action, *columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(action, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, noted = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, noted
        done += count
        if (count and done == total) or time.monotonic() - noted > _SECONDS_A_NOTE:
            noted = time.monotonic()
            log.info(f"{action}: {format_bytes(done)} of {format_bytes(total)}")

    yield advance
