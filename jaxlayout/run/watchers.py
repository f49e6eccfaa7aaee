"""Sends each line of metrics to the run folder, the terminal, TensorBoard and the user's trackers."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

from jaxlayout.checkpoint import storage
from jaxlayout.config import targets
from jaxlayout.config.parse import plain
from jaxlayout.config.schema import Config, WatchConfig
from jaxlayout.errors import UserError
from jaxlayout.layout.record import Leaf
from jaxlayout.run.reporters import Progress, Scalars, require_tensorboard
from jaxlayout.run.run_folder import RunFolder


def check_watch(watch: WatchConfig, run_dir: storage.PathLike) -> None:
    if not storage.is_local(run_dir) and (watch.tensorboard or watch.profile.first):
        raise UserError(
            f"watch.tensorboard and watch.profile need a local disk, which {run_dir} is not. "
            "Switch them off, or send the metrics elsewhere with watch.trackers."
        )
    if watch.tensorboard:
        require_tensorboard()
    _bound_trackers(watch)


def work_per_step(config: Config, fields: Mapping[str, Leaf], peak_seconds: float | None) -> dict[str, float]:
    """For each rate, the amount that a step's seconds divide."""
    work: dict[str, float] = {"examples_per_second": config.train.batch_size}
    if "inputs" in fields and fields["inputs"].shape and "int" in fields["inputs"].dtype:
        work["tokens_per_second"] = config.train.batch_size * math.prod(fields["inputs"].shape)
    return work | ({"mfu": peak_seconds} if peak_seconds else {})


class Watchers(contextlib.ExitStack):
    """Drops every line until it is opened, which happens on process 0 alone."""

    def __init__(self, config: Config, run: RunFolder, work: Mapping[str, float]) -> None:
        super().__init__()
        self._config, self._run, self._work = config, run, work
        self._trackers: list[Any] = []
        self._scalars: Scalars | None = None
        self._progress: Progress | None = None

    def make_trackers(self, start: int) -> None:
        offered = {"run_dir": str(self._run.path), "config": plain(self._config), "step": start}
        for where, bound in _bound_trackers(self._config.watch).items():
            wanted = [
                key for key in offered if targets.accepts(bound.func, key) and key not in bound.keywords
            ]
            tracker = targets.call(bound, where, **{key: offered[key] for key in wanted})
            if not callable(getattr(tracker, "log", None)):
                raise UserError(
                    f"{where}._target_ returned a {type(tracker).__name__}, which has no `log`. "
                    "Return an object with the method log(values, step)."
                )
            if end := getattr(tracker, "close", None) or getattr(tracker, "finish", None):
                self.callback(end)
            self._trackers.append(tracker)

    def open(self, start: int, resumed: bool) -> None:
        if self._config.watch.tensorboard:
            self._scalars = Scalars(self._run.path / "tensorboard", start if resumed else None)
            self._trackers.insert(0, self.enter_context(contextlib.closing(self._scalars)))
        self._progress = self.enter_context(contextlib.closing(Progress(start, self._config.train.steps)))
        self.callback(self._run.flush)

    @property
    def awaits_first_line(self) -> bool:
        return self._progress is not None and not self._run.logged_steps

    def advance(self, step: int) -> None:
        if self._progress:
            self._progress.advance(step)

    def log(self, line: dict[str, Any], amending: bool = False) -> None:
        if not self._progress:
            return
        (self._run.amend if amending else self._run.log)(line)
        if seconds := line.get("seconds_per_step"):
            line = line | {name: amount / seconds for name, amount in self._work.items()}
        self._progress.show(line)
        for tracker in self._trackers:
            tracker.log(_scalars(line), step=line["step"])

    def sync(self) -> None:
        if self._progress:
            self._run.sync()
        if self._scalars:
            self._scalars.flush()


def _bound_trackers(watch: WatchConfig) -> dict[str, functools.partial]:
    nodes = {f"watch.trackers.{name}": node for name, node in watch.trackers.items() if node}
    return {where: targets.bind(node, where) for where, node in nodes.items()}


def _scalars(line: Mapping[str, Any]) -> dict[str, float]:
    flat: dict[str, Any] = {}
    for name, value in line.items():
        flat |= (
            {f"{name}/{n}": item for n, item in enumerate(value)}
            if isinstance(value, list)
            else {name: value}
        )
    return {name: math.nan if value is None else value for name, value in flat.items() if name != "step"}
