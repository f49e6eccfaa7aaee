"""What a run shows while it trains: a bar on a terminal, and plain lines elsewhere."""

import datetime
import sys
from typing import Any

from jaxlayout.errors import printable


class Progress:
    def __init__(self, start: int, steps: int) -> None:
        self._steps = steps
        self._bar = None
        if sys.stdout.isatty():
            from rich import progress

            columns = (
                "step {task.completed}/{task.total}",
                progress.BarColumn(),
                progress.TextColumn("{task.description}", markup=False),
            )
            self._bar = progress.Progress(*columns)
            self._task = self._bar.add_task("", total=steps, completed=start)
            self._bar.start()

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step)

    def show(self, line: dict[str, Any]) -> None:
        parts = [f"loss {_number(line['loss'])}"] if "loss" in line else []
        if seconds := line.get("seconds_per_step"):
            left = datetime.timedelta(seconds=round(seconds * (self._steps - line["step"])))
            tokens = line.get("tokens_per_second")
            parts += [
                f"{tokens:,.0f} tokens/s" if tokens else f"{line['examples_per_second']:,.1f} examples/s"
            ]
            parts += [f"{line['mfu']:.1%} MFU"] if "mfu" in line else []
            parts += [f"{left} left"]
        if self._bar:
            self._bar.update(self._task, description="  ".join(parts))
        evaluated = [f"{name} {_number(value)}" for name, value in line.items() if name.startswith("eval_")]
        if evaluated or not self._bar:
            self.say("  ".join([f"step {line['step']}/{self._steps}", *parts[:1], *evaluated, *parts[1:]]))

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False)
        else:
            print(printable(text), flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}" if 1e-2 <= abs(value) < 1e5 else f"{value:.3e}"
