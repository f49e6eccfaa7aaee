"""A profiler trace of a range of steps."""

import jax
from etils import epath

from jaxlayout.config.schema import ProfileConfig
from jaxlayout.errors import log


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
