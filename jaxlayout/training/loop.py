"""The training loop. It launches step n, and only then reads the metrics of step n - 1."""

import contextlib
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlayout.adapters.interface import Arrays
from jaxlayout.checkpoint import folder
from jaxlayout.checkpoint.save import Saver
from jaxlayout.errors import UserError, log
from jaxlayout.training import identity
from jaxlayout.training.evaluation import Evaluation
from jaxlayout.training.feed import Feed, prefetched
from jaxlayout.training.metrics import StepClock, metrics_line
from jaxlayout.training.program import Program
from jaxlayout.training.progress import Progress
from jaxlayout.training.run_folder import RunFolder


@dataclass
class Loop:
    program: Program
    feed: Feed
    evaluate: Evaluation
    run: RunFolder
    saver: Saver
    progress: Progress

    def __post_init__(self) -> None:
        self._config = self.program.blueprint.config
        self._diverged: set[int] = set()

    def train(self, update: jax.stages.Compiled, state: Arrays, start: int) -> None:
        train = self._config.train
        done, self._clock = self.program.counter(start), StepClock(start)
        unread: tuple[int, Arrays] | None = None
        with contextlib.closing(prefetched(self.feed.step, range(start, train.steps))) as batches:
            for step, batch in enumerate(batches, start + 1):
                state, done, metrics = update(state, done, batch)
                if unread:
                    self._report(*unread)
                unread = step, metrics
                last = step == train.steps
                evaluating = last or _due(step, train.eval_every)
                saving = last or _due(step, self._config.checkpoint.every)
                if evaluating or saving:
                    self._report(*unread, (state, done) if evaluating else None)
                    unread = None
                if saving:
                    with self._clock.paused():
                        self._save(state, step)
        self._finish()

    def evaluate_and_save(self, state: Arrays, step: int) -> None:
        """All that a run with no step to take does."""
        self._log(metrics_line(step, self.evaluate(state, self.program.counter(step))))
        self._save(state, step)
        self._finish()

    def _report(
        self, step: int, metrics: Arrays, to_evaluate: tuple[Arrays, jax.Array] | None = None
    ) -> None:
        self._check_finite(step, np.isfinite(np.asarray(metrics["loss"])), "The loss is not finite at")
        self.saver.poll()
        self.progress.advance(step)
        if self.run.logged_steps and not to_evaluate and not _due(step, self._config.train.log_every):
            return
        values: dict[str, Any] = {**metrics, "seconds_per_step": self._clock.seconds_per_step(step)}
        if to_evaluate:
            with self._clock.paused():
                values |= self.evaluate(*to_evaluate)
        self._log(metrics_line(step, values))

    def _log(self, line: dict[str, Any]) -> None:
        self.run.log(line)
        self.progress.show(line)

    def _check_finite(self, step: int, finite: np.ndarray, problem: str) -> None:
        if finite.all():
            return
        if not finite.any():
            self.saver.wait()
            saved = folder.steps(self.run.path)
            kept = f"The checkpoint of step {saved[-1]} is kept. " if saved else ""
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
        self._finish()
        blueprint = self.program.blueprint
        self.saver.save(
            folder.step_path(self.run.path, step),
            blueprint.tree(state),
            layout=self.program.arrangement.layout,
            step=step,
            run=identity.describe(blueprint),
        )

    def _finish(self) -> None:
        """Old checkpoints go only once a newer one is whole."""
        self.saver.wait()
        folder.prune(self.run.path, self._config.checkpoint.keep)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
