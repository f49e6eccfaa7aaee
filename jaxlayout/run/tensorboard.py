"""Scalars for TensorBoard."""

import time
from collections.abc import Mapping
from typing import Any

from etils import epath

from jaxlayout.errors import UserError
from jaxlayout.run.claim import writing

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
