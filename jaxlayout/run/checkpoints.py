"""A run's saves. Old checkpoints go once a newer one is whole and has given a finite loss."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax

from jaxlayout.adapters.interface import Arrays
from jaxlayout.checkpoint import folder
from jaxlayout.checkpoint.save import Saver
from jaxlayout.config.schema import CheckpointConfig
from jaxlayout.step.placement import Arrangement


class Checkpoints(AbstractContextManager):
    def __init__(
        self, arrangement: Arrangement, run_dir: Path, run: dict[str, Any], config: CheckpointConfig
    ) -> None:
        self._layout, self._blueprint, self.run_dir = arrangement.layout, arrangement.blueprint, run_dir
        self._run, self._keep, self.every = run, config.keep, config.every
        self._saver, self._pool = Saver(), ThreadPoolExecutor(1, thread_name_prefix="jaxlayout-prune")
        self._settling: Future[None] | None = None
        self._on_trial = True

    def save(self, state: Arrays, step: int, place: dict[str, Any] | None) -> None:
        """Returns once the state may be donated. `place` is that step's in the data."""
        self.wait()
        self._saver.save(
            folder.step_path(self.run_dir, step),
            self._blueprint.state.tree(state),
            layout=self._layout,
            step=step,
            run=self._run | {"place": place},
            twins=self._twins(),
        )
        self._settling, self._on_trial = self._pool.submit(self._saver.wait), True

    def vouch(self) -> None:
        """The latest checkpoint is good: a later step's loss was finite, or the run ends with it."""
        if self._on_trial:
            self._settling, self._on_trial = self._pool.submit(self._prune, self._settling), False

    def poll(self) -> None:
        """Raises what stopped the last save, if it has failed by now."""
        if self._settling and self._settling.done():
            self.wait()

    def wait(self) -> None:
        settling, self._settling = self._settling, None
        if settling:
            settling.result()

    def latest(self) -> int | None:
        self.wait()
        return max(folder.steps(self.run_dir), default=None)

    def __exit__(self, *_: object) -> None:
        with self._pool:
            self.wait()

    def _twins(self) -> dict[str, Path | None]:
        """The base under `train.lora` is as the latest checkpoint has it."""
        base = self._blueprint.state.lora.base
        latest = self.latest() if base else None
        return dict.fromkeys(base, None if latest is None else folder.step_path(self.run_dir, latest))

    def _prune(self, saving: Future[None] | None) -> None:
        if saving:
            saving.result()
        if jax.process_index() == 0:
            folder.prune(self.run_dir, self._keep)
