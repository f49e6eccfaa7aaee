"""The files of a run folder, checkpoints aside."""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from jaxlayout.config.compose import to_yaml
from jaxlayout.config.schema import Config
from jaxlayout.errors import UserError
from jaxlayout.layout.record import Layout


def default_run_dir() -> str:
    return f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = epath.Path(path).expanduser()
        self.logged_steps = 0

    def begin(self, config: Config, layout: Layout, step: int, resumed: bool, changes: list[str]) -> None:
        """Write the config and the layout, and drop metrics of steps that will be taken again."""
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            self._replace("config.yaml", to_yaml(config))
            self._replace("layout.json", json.dumps(layout.to_json(), indent=1) + "\n")
            kept = self._metrics_until(step) if resumed else []
            self._replace("metrics.jsonl", "".join(kept))
        self.logged_steps = len(kept)
        if changes:
            self._append("changes.jsonl", {"step": step, "changes": changes})

    def log(self, line: dict[str, Any]) -> None:
        self._append("metrics.jsonl", line)
        self.logged_steps += 1

    def _metrics_until(self, step: int) -> list[str]:
        file = self.path / "metrics.jsonl"
        kept = []
        for line in file.read_text().splitlines() if file.exists() else []:
            # A kill can cut the last line short.
            with contextlib.suppress(json.JSONDecodeError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + "\n")
        return kept

    def _append(self, name: str, line: dict[str, Any]) -> None:
        with self._writing(), (self.path / name).open("a") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def _replace(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.new"
        draft.write_text(text)
        draft.replace(self.path / name)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error}. Mend that, or choose another run_dir."
            ) from None
