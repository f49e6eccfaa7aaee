"""A run's saves. Old checkpoints go as soon as a newer one is whole, and no sooner."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
from etils import epath

from jaxlayout.adapters.interface import Arrays
from jaxlayout.checkpoint import folder
from jaxlayout.checkpoint.save import Saver
from jaxlayout.training import identity
from jaxlayout.training.arrangement import Arrangement


class Checkpoints:
    def __init__(self, arrangement: Arrangement, run_dir: epath.Path) -> None:
        self._layout, self._blueprint, self._run_dir = arrangement.layout, arrangement.blueprint, run_dir
        self._saver, self._pool = Saver(), ThreadPoolExecutor(1, thread_name_prefix="jaxlayout-prune")
        self._settling: Future[None] | None = None

    def save(self, state: Arrays, step: int) -> None:
        """Returns once the state may be donated."""
        self.wait()
        self._saver.save(
            folder.step_path(self._run_dir, step),
            self._blueprint.tree(state),
            layout=self._layout,
            step=step,
            run=identity.describe(self._blueprint),
        )
        self._settling = self._pool.submit(self._settle)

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
        return max(folder.steps(self._run_dir), default=None)

    def close(self) -> None:
        with self._pool:
            self.wait()

    def _settle(self) -> None:
        self._saver.wait()
        if jax.process_index() == 0:
            folder.prune(self._run_dir, self._blueprint.config.checkpoint.keep)
