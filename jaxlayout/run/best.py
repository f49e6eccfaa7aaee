"""`checkpoint.best`: which evaluated step is the best so far, and when to stop waiting for a better one.

A resume works both out again from the run's metrics, so a kill at any point changes neither.
"""

from collections.abc import Collection, Sequence

from jaxlayout.checkpoint import folder
from jaxlayout.cluster.agreement import on_first
from jaxlayout.config.schema import BestConfig, TrainConfig
from jaxlayout.errors import UserError, log, suggestion
from jaxlayout.run.callbacks import Callback
from jaxlayout.run.evaluation import evaluates
from jaxlayout.run.run_folder import RunFolder
from jaxlayout.run.start import Start
from jaxlayout.run.watchers import Line

_REMEMBERED = 3
"""The best step's save may not have begun, and that of the one before may not have ended."""


class Best:
    """Every process holds the same one, made from the values of process 0."""

    def __init__(self, config: BestConfig, train: TrainConfig, run: RunFolder) -> None:
        self._config, self._train, self._run = config, train, run
        self._leaders: list[tuple[int, float]] = []
        self._waited, self._judged, self._of_every_step = 0, -1, False

    @property
    def step(self) -> int | None:
        return self._leaders[-1][0] if self._leaders else None

    @property
    def out_of_patience(self) -> bool:
        return self._config.patience is not None and self._waited >= self._config.patience

    def check(
        self, trained: Collection[str], evaluated: Collection[str], callbacks: Sequence[Callback]
    ) -> None:
        """Given the names of a step's metrics and of an evaluation's. Only a call shows a callback's."""
        metric = str(self._config.metric)
        self._of_every_step = metric in trained
        owners = [callback for callback in callbacks if metric.startswith(f"{callback.name}_")]
        if metric in trained or metric in evaluated:
            if self._train.eval_every is None:
                log.warning("checkpoint.best has only the last step to choose from. Set train.eval_every.")
        elif owners:
            max(owners, key=lambda callback: len(callback.name)).followed = metric
        else:
            cause = "" if evaluated else " The recipe has no evaluation data."
            raise UserError(
                f"checkpoint.best.metric is '{metric}', which this run never logs.{cause} "
                + suggestion(metric, [*evaluated, *trained, *(f"{c.name}_KEY" for c in callbacks)])
            )

    def begin_at(self, start: Start) -> None:
        def history() -> list[tuple[int, float | None, bool]]:
            saved = set(folder.steps(self._run.path))
            lines = [line for line in self._run.metrics() if line["step"] <= start.step]
            return [(*found, found[0] in saved) for line in lines if (found := self._reading(line))]

        if self._config.metric and start.resumed:
            for step, value, is_saved in on_first(history):
                self._count(step, value, is_saved)

    def judge(self, line: Line) -> None:
        """Given a step's values so far, any number of times."""

        def record() -> None:
            if self.step == line["step"]:
                self.record()

        is_new = self._config.metric and line["step"] != self._judged
        if is_new and (found := on_first(lambda: self._reading(line))):
            self._count(*found)
            on_first(record)

    def record(self) -> None:
        """For `RUN@best` and for pruning. Called on process 0."""
        if self._config.metric:
            leaders = [{"step": step, "value": value} for step, value in self._leaders]
            folder.record_best(self._run.path, self._config.metric, leaders)
        else:
            folder.settle_best(self._run.path)

    def summary(self) -> str:
        metric, patience = self._config.metric, self._config.patience
        best = "".join(f"The best {metric} is {v:.6g}, at step {step}. " for step, v in self._leaders[-1:])
        ended = f"The run has ended, after checkpoint.best.patience={patience} evaluations without a gain."
        return (best + ended * self.out_of_patience).strip()

    def _reading(self, line: Line) -> tuple[int, float | None] | None:
        step, value = line["step"], line.get(str(self._config.metric))
        counts = not self._of_every_step or "eval_loss" in line or evaluates(self._train, step)
        if counts and self._config.metric in line:
            return step, value if isinstance(value, int | float) else None
        return None

    def _count(self, step: int, value: float | None, is_saved: bool = True) -> None:
        sign = 1 if self._config.mode == "min" else -1
        self._judged, self._waited = step, self._waited + 1
        if value is not None and (not self._leaders or sign * value < sign * self._leaders[-1][1]):
            self._waited = 0
            if is_saved:
                self._leaders = [*self._leaders, (step, value)][-_REMEMBERED:]
