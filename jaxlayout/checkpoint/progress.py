"""Progress in bytes, on stderr: a bar on a terminal, and a plain line now and then elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from jaxlayout.layout.record import format_bytes

_SECONDS_A_LINE = 5


@contextlib.contextmanager
def byte_progress(label: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of bytes done."""
    if not shown:
        yield lambda _: None
    elif sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
        with progress.Progress(
            label,
            progress.BarColumn(),
            *columns,
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda count: bar.advance(task, count)
    else:
        done, printed = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, printed
            done += count
            if done == total or time.monotonic() - printed > _SECONDS_A_LINE:
                printed = time.monotonic()
                print(f"{label}: {format_bytes(done)} of {format_bytes(total)}", file=sys.stderr, flush=True)

        yield advance
