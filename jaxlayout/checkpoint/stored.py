"""Finds a checkpoint and reads its metadata."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tensorstore as ts

from jaxlayout.checkpoint import orbax_format, seal, storage
from jaxlayout.checkpoint.contents import Contents, StoredArray
from jaxlayout.checkpoint.storage import PathLike
from jaxlayout.errors import Damaged, UserError
from jaxlayout.layout.record import Layout


@dataclass(frozen=True)
class Stored:
    path: Path
    step: int | None
    run: Any
    """What training stored about itself. None if the state comes from another program."""
    layout: Layout | None
    """None if the state comes from another program, even after resharding."""
    contents: Contents = field(repr=False)
    stores: dict[str, ts.TensorStore] = field(repr=False)
    record: dict[str, Any] | None = field(repr=False)
    """None unless jaxlayout wrote these files, with checksums."""
    gaps_are_zeros: bool = False

    @property
    def arrays(self) -> dict[str, StoredArray]:
        return self.contents.arrays

    def recorded_layout(self) -> Layout | None:
        """As `layout`, but also for a foreign checkpoint that was resharded."""
        return self.layout or (Layout.from_stored(self.record["layout"]) if self.record else None)


def open_checkpoint(path: PathLike) -> Stored:
    """Opens a checkpoint folder, or the latest checkpoint of a run folder or of an Orbax manager's folder."""
    folder = storage.absolute(path)
    try:
        folder = _locate(folder)
        return _open_sealed(folder) if seal.is_sealed(folder) else _open_foreign(folder)
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error}") from error


def _step_in(name: str) -> int | None:
    match = re.fullmatch(r"(?:.*_)?([0-9]+)", name)
    return int(match[1]) if match else None


def _locate(folder: Path) -> Path:
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Give a run folder or a checkpoint folder.")
    if not (orbax_format.is_checkpoint(folder) or seal.is_sealed(folder)):
        parent = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
        steps = {child: _step_in(child.name) for child in parent.iterdir() if child.is_dir()}
        if whole := {c: step for c, step in steps.items() if step is not None and storage.is_whole(c)}:
            return max(whole, key=whole.__getitem__)
        if parent != folder or folder.name == "checkpoints":
            raise UserError(f"{parent} holds no finished checkpoint yet.")
    if not storage.is_whole(folder):
        raise UserError(f"{folder} is unfinished: its writer is still at work, or was stopped.")
    return folder


def _open_sealed(folder: Path) -> Stored:
    record = seal.read_record(folder)
    opened = orbax_format.read(folder, record["items"], record["prefixed"])
    arrays = opened.contents.arrays
    for path, key in record["custom_keys"].items():
        shape, dtype = tuple(key["shape"]), key["dtype"]
        arrays[path] = replace(arrays[path], shape=shape, dtype=dtype, key_impl=key["impl"], custom_key=True)
    layout = None if record["foreign"] else Layout.from_stored(record["layout"])
    return Stored(folder, record["step"], record["run"], layout, opened.contents, opened.stores, record)


def _open_foreign(folder: Path) -> Stored:
    items = orbax_format.find_items(folder)
    if not items and folder.parent.name == "checkpoints" and folder.name.isdecimal():
        raise Damaged(folder, "its metadata files are missing")
    if not items and not orbax_format.is_checkpoint(folder):
        raise UserError(
            f"{folder} is not a checkpoint: it has no {orbax_format.TREE_FILE} file and no steps. "
            "Give a run folder or an Orbax checkpoint folder."
        )
    opened = orbax_format.read(folder, items, prefixed=len(items) > 1)
    step = _step_in(folder.name)
    return Stored(folder, step, None, None, opened.contents, opened.stores, None, opened.gaps_are_zeros)
