"""The checkpoints of a run folder. With several processes, only one calls the functions that change it."""

import json
import re
from pathlib import Path
from typing import Any

from jaxlayout import store
from jaxlayout.checkpoint.format import seal
from jaxlayout.errors import UserError, log
from jaxlayout.store import PathLike

_STEP = "(?:0|[1-9][0-9]*)"
_BEST_FILE = "_jaxlayout_best.json"


def step_path(run_dir: PathLike, step: int) -> Path:
    return store.absolute(run_dir) / "checkpoints" / str(step)


def steps(run_dir: PathLike) -> list[int]:
    """The steps whose save was finished, oldest first."""
    with store.reading(store.absolute(run_dir), "the checkpoints"):
        return sorted(int(path.name) for path in _folders(run_dir, _STEP) if store.of(path).is_whole(path))


def holds_ours(run_dir: PathLike) -> bool:
    """Whether jaxlayout wrote any of the checkpoints."""
    return any(seal.is_sealed(step_path(run_dir, step)) for step in steps(run_dir))


def record_best(run_dir: PathLike, metric: str, leaders: list[dict[str, Any]]) -> None:
    """`leaders` are the last steps that were the best in their turn. The latest may be yet to be saved."""
    with store.writing(run_dir):
        store.of(run_dir).replace_file(
            _best_file(run_dir), json.dumps({"metric": metric, "best": leaders}) + "\n"
        )


def best_step(run_dir: PathLike) -> int | None:
    """The best step whose save was finished."""
    return max((leader["step"] for leader in _saved_leaders(run_dir)[1]), default=None)


def settle_best(run_dir: PathLike) -> None:
    """Forgets the best steps that have no checkpoint, since a run may save another under their number."""
    metric, leaders = _saved_leaders(run_dir)
    if metric:
        record_best(run_dir, metric, leaders)


def _best_file(run_dir: PathLike) -> Path:
    return step_path(run_dir, 0).parent.parent / _BEST_FILE


def _saved_leaders(run_dir: PathLike) -> tuple[str | None, list[dict[str, Any]]]:
    file = _best_file(run_dir)
    with store.reading(file.parent, _BEST_FILE):
        content = file.read_bytes() if file.exists() else None
    if content is None:
        return None, []
    saved = steps(run_dir)
    try:
        record = json.loads(content)
        return record["metric"], [leader for leader in record["best"] if leader["step"] in saved]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError(
            f"{file} is damaged, so the best step is not known. Delete it: training on with "
            "checkpoint.best.metric set writes it anew."
        ) from None


def prune(run_dir: PathLike, keep: int | None) -> None:
    """Removes all but the newest `keep` checkpoints and the best. None keeps them all."""
    if keep is not None and keep < 1:
        raise UserError(
            f"checkpoint.keep is {keep}, which would remove every checkpoint. Set it to 1 or more."
        )
    for step in sorted({*steps(run_dir)[:-keep]} - {best_step(run_dir)}) if keep else []:
        with store.writing(step_path(run_dir, step)):
            store.of(run_dir).remove(step_path(run_dir, step))


def set_aside(path: PathLike) -> Path:
    """Renames a damaged checkpoint so that it is neither resumed nor pruned. Returns where it now is."""
    damaged = store.absolute(path)
    files = store.of(damaged)
    with store.writing(damaged):
        files.move(damaged, place := files.damaged_name(damaged))
    return place


def clear_unfinished(run_dir: PathLike) -> None:
    """Removes what killed saves and removals left. No save may be in progress."""
    files = store.of(run_dir)
    with store.writing(run_dir):
        for path in sorted(_folders(run_dir, f"{_STEP}(?:{store.ATTEMPT})?")):  # A step before its attempts.
            if files.is_whole(path):
                continue
            if path.name.isdecimal() and files.is_taken(path) and (path / seal.RECORD_FILE).exists():
                log.warning(f"{path} lacks {store.COMMIT_FILE}, so it is set aside as {set_aside(path)}.")
            else:
                files.remove(path)


def _folders(run_dir: PathLike, pattern: str) -> list[Path]:
    parent = step_path(run_dir, 0).parent
    try:
        return [child for child in parent.iterdir() if re.fullmatch(pattern, child.name) and child.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
