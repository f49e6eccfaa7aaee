"""The training loop. It launches step n, and only then reads the metrics of step n - 1."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlayout.adapters.interface import Arrays
from jaxlayout.config.schema import Config
from jaxlayout.errors import UserError, log
from jaxlayout.run.checkpoints import Checkpoints
from jaxlayout.run.evaluation import Evaluation
from jaxlayout.run.feed import Feed, prefetched
from jaxlayout.run.reporters import Profile
from jaxlayout.run.stopping import Stop
from jaxlayout.run.watchers import Watchers
from jaxlayout.step.program import Program


@dataclass
class Loop:
    config: Config
    program: Program
    feed: Feed
    evaluate: Evaluation
    checkpoints: Checkpoints
    watchers: Watchers
    stop: Stop

    def __post_init__(self) -> None:
        self._diverged: set[int] = set()

    def train(self, update: jax.stages.Compiled, state: Arrays, start: int, profile: Profile) -> int:
        """Returns the step at which it stopped and saved."""
        train, stop = self.config.train, self.stop
        done, self._clock = self.program.counter(start), StepClock(start)
        unread: tuple[int, Arrays] | None = None
        with contextlib.closing(prefetched(self.feed.step, range(start, train.steps))) as batches:
            for step, batch in enumerate(batches, start + 1):
                if step == profile.first:
                    jax.block_until_ready(done)
                    with self._clock.paused():
                        profile.start()
                state, done, metrics = update(state, done, batch)
                if unread:
                    self._report(*unread)
                unread = step, metrics
                last = step == train.steps
                evaluating = last or due(step, train.eval_every)
                saving = last or stop.reached() or due(step, self.config.checkpoint.every)
                if not (evaluating or saving or step == profile.last):
                    if self.program.mesh.size == 1 and metrics["loss"].is_ready():
                        # The step ran inline, so waiting for the next would charge its time to this one.
                        self._report(*unread)
                        unread = None
                    continue
                self._report(*unread, (state, done) if evaluating else None)
                unread = None
                jax.block_until_ready(done)
                with self._clock.paused():
                    if step == profile.last:
                        profile.close()
                    if saving or stop.signal:
                        self._save(state, step)
                if stop.signal:
                    return step
        return train.steps

    def evaluate_and_save(self, state: Arrays, step: int) -> None:
        """All that a run with no step to take does."""
        self.watchers.log(metrics_line(step, self.evaluate(state, self.program.counter(step))))
        self._save(state, step)

    def complete_evaluation(self, state: Arrays, step: int) -> None:
        """Makes up for the evaluation that a signal cut short."""
        if values := self.evaluate(state, self.program.counter(step)):
            self.watchers.log(metrics_line(step, values), amending=True)

    def _report(
        self, step: int, metrics: Arrays, to_evaluate: tuple[Arrays, jax.Array] | None = None
    ) -> None:
        self._check_finite(step, np.isfinite(np.asarray(metrics["loss"])), "The loss is not finite at")
        self.checkpoints.vouch()
        self.checkpoints.poll()
        self.watchers.advance(step)
        if not (to_evaluate or due(step, self.config.train.log_every) or self.watchers.awaits_first_line):
            return
        values: dict[str, Any] = {**metrics, "seconds_per_step": self._clock.seconds_per_step(step)}
        if to_evaluate:
            with self._clock.paused():
                values |= self.evaluate(*to_evaluate)
        self.watchers.log(metrics_line(step, values))

    def _check_finite(self, step: int, finite: np.ndarray, problem: str) -> None:
        if finite.all():
            return
        if not finite.any():
            saved = self.checkpoints.latest()
            kept = "" if saved is None else f"The checkpoint of step {saved} is kept. "
            raise UserError(
                f"{problem} step {step}, so the run stops. {kept}"
                "A lower learning rate or train.clip_norm may help."
            )
        for member in sorted(set(np.flatnonzero(~finite).tolist()) - self._diverged):
            log.warning(f"{problem} step {step} for member {member}. The other members go on.")
            self._diverged.add(member)

    def _save(self, state: Arrays, step: int) -> None:
        # A step's loss is taken before its update, so a finite loss does not vouch for the parameters.
        self._check_finite(
            step, np.asarray(self.program.all_finite(state)), "The parameters are not finite after"
        )
        self.watchers.sync()
        self.checkpoints.save(state, step)


def due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def metrics_line(step: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Plain JSON. An ensemble's metric becomes `member_NAME`, and `NAME` the mean of the finite members."""
    line: dict[str, Any] = {"step": step}
    for name in sorted(metrics, key=lambda name: name != "loss"):
        value = np.asarray(metrics[name], np.float64)
        finite = value[np.isfinite(value)]
        line[name] = float(finite.mean()) if finite.size else None
        if value.ndim:
            line[f"member_{name}"] = [item if math.isfinite(item) else None for item in value.tolist()]
    return line


class StepClock:
    def __init__(self, step: int) -> None:
        self._step, self._since = step, time.perf_counter()

    def seconds_per_step(self, step: int) -> float:
        """Since the last time that this was asked."""
        now = time.perf_counter()
        seconds = (now - self._since) / (step - self._step)
        self._step, self._since = step, now
        return seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began
