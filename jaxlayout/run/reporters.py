"""What a run tells the terminal, TensorBoard and the profiler."""

import datetime
import sys
import time
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from jaxlayout.config.schema import ProfileConfig
from jaxlayout.errors import UserError, log, printable
from jaxlayout.run.claim import writing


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


_FLUSH_SECONDS = 5


def require_tensorboard() -> None:
    try:
        import tensorboardX  # noqa: F401
    except ModuleNotFoundError:
        raise UserError(
            "watch.tensorboard needs tensorboardX. Install it with: pip install 'jaxlayout[tensorboard]'"
        ) from None


class Scalars:
    """Unlike `SummaryWriter` it has no queue, so what precedes a checkpoint is on disk before that is."""

    def __init__(self, folder: epath.Path, valid_until: int | None) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._folder, self._event, self._flushed_at = folder, Event, 0.0
        with writing(folder):
            folder.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # Tells the reader to forget what an earlier attempt logged from this step on.
        self._write(0 if valid_until is None else valid_until + 1, session_log={"status": SessionLog.START})

    def log(self, values: Mapping[str, float], step: int) -> None:
        self._write(step, summary={"value": [{"tag": k, "simple_value": v} for k, v in values.items()]})
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        with writing(self._folder):
            self._writer.flush()
        self._flushed_at = time.monotonic()

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        with writing(self._folder):
            self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))


class Profile:
    """Every process pauses at the same two steps, and process 0 traces between them."""

    def __init__(self, config: ProfileConfig, run_dir: epath.Path, start: int) -> None:
        self.last = config.last or config.first or 0
        self.first = max(config.first or 0, start + 1) if start < self.last else 0
        self._folder, self._tracing = run_dir / "profile", False
        if 0 < self.last <= start:
            log.warning(f"watch.profile ends at step {self.last}, which is done, so nothing is traced.")

    def start(self) -> None:
        if jax.process_index() == 0:
            jax.profiler.start_trace(str(self._folder))
            self._tracing = True

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            log.info(f"Wrote a profile to {self._folder}.")
