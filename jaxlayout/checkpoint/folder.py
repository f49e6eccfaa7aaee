"""The checkpoints of a run folder. With several processes, only one calls the functions that change it."""

import re
from pathlib import Path

from jaxlayout.checkpoint import filesystem
from jaxlayout.checkpoint.filesystem import PathLike
from jaxlayout.checkpoint.format import seal
from jaxlayout.errors import UserError

_STEP = "(?:0|[1-9][0-9]*)"


def step_path(run_dir: PathLike, step: int) -> Path:
    return filesystem.absolute(run_dir) / "checkpoints" / str(step)


def steps(run_dir: PathLike) -> list[int]:
    """The steps whose save was finished, oldest first."""
    with filesystem.reading(filesystem.absolute(run_dir), "the checkpoints"):
        return sorted(int(path.name) for path in _folders(run_dir, _STEP) if filesystem.is_whole(path))


def holds_ours(run_dir: PathLike) -> bool:
    """Whether jaxlayout wrote any of the checkpoints."""
    return any(seal.is_sealed(step_path(run_dir, step)) for step in steps(run_dir))


def prune(run_dir: PathLike, keep: int | None) -> None:
    """Removes all but the newest `keep` checkpoints. None keeps them all."""
    if keep is not None and keep < 1:
        raise UserError(
            f"checkpoint.keep is {keep}, which would remove every checkpoint. Set it to 1 or more."
        )
    for step in steps(run_dir)[:-keep] if keep else []:
        with filesystem.writing(step_path(run_dir, step)):
            filesystem.remove(step_path(run_dir, step))


def set_aside(path: PathLike) -> Path:
    """Renames a damaged checkpoint so that it is neither resumed nor pruned. Returns where it now is."""
    damaged = filesystem.absolute(path)
    if not filesystem.is_local(damaged):
        raise UserError(f"Setting {damaged} aside needs a local disk. Move it yourself, and run again.")
    with filesystem.writing(damaged):
        filesystem.move(damaged, place := filesystem.damaged_name(damaged))
    return place


def clear_unfinished(run_dir: PathLike) -> None:
    """Removes what killed saves and removals left. No save may be in progress."""
    for path in sorted(_folders(run_dir, f"{_STEP}(?:{filesystem.ATTEMPT})?")):  # A step before its attempts.
        if not filesystem.is_whole(path):
            with filesystem.writing(path):
                filesystem.remove(path)


def _folders(run_dir: PathLike, pattern: str) -> list[Path]:
    parent = step_path(run_dir, 0).parent
    children = parent.iterdir() if parent.is_dir() else ()
    return [child for child in children if re.fullmatch(pattern, child.name) and child.is_dir()]
