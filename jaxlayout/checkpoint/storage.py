"""Folders on a disk or an object store: access, atomic publishing, and what a failure means."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import tensorstore as ts
from etils import epath

from jaxlayout.errors import Damaged, UserError

PathLike = str | os.PathLike[str]

UNFINISHED = ".orbax-checkpoint-tmp"
"""Ends the name of a folder that is being written or removed. Stock Orbax refuses such a folder too."""
COMMIT_FILE = "commit_success.txt"
"""Written last. On an object store, where no rename is atomic, it alone marks a checkpoint as whole."""
_CLAIM_FILE = "_unfinished"
_DAMAGE_CODES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")


def is_local(path: PathLike) -> bool:
    return "://" not in os.fspath(path)


def absolute(path: PathLike) -> epath.Path:
    return epath.Path(os.path.abspath(os.path.expanduser(path)) if is_local(path) else os.fspath(path))


def kvstore(folder: epath.Path) -> dict[str, Any]:
    if is_local(folder):
        return {"driver": "file", "path": f"{folder}/"}
    return ts.KvStore.Spec(f"{folder}/").to_json()


def read_files(folder: epath.Path, names: list[str]) -> dict[str, bytes | None]:
    """Reads small files side by side. One that is missing gives None."""
    store = ts.KvStore.open(kvstore(folder)).result()
    with reading(folder, "its metadata"):
        reads = [store.read(name) for name in names]
        results = [read.result() for read in reads]
    return {n: r.value if r.state == "value" else None for n, r in zip(names, results, strict=True)}


def write_files(folder: epath.Path, files: Mapping[str, bytes]) -> None:
    """Writes small files side by side, and flushes them to the disk."""
    store = ts.KvStore.open(kvstore(folder)).result()
    writes = [store.write(name, content) for name, content in files.items()]
    for write in writes:
        write.exception()  # None may still be running when a failure has the folder removed.
    for write in writes:
        write.result()


def reason(error: BaseException) -> str:
    """The message of an error, less the specs and source locations that TensorStore appends."""
    text = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
    return re.sub(r"^[A-Z_]+: ", "", text)


@contextlib.contextmanager
def reading(checkpoint: epath.Path, what: str) -> Iterator[None]:
    """Tells damage from a passing fault, such as a denied permission or a lost connection."""
    try:
        yield
    except (ValueError, OSError) as error:
        from_system = re.search(r"os_error_code='(?!2')", str(error))
        if isinstance(error, FileNotFoundError) or (str(error).startswith(_DAMAGE_CODES) and not from_system):
            raise Damaged(checkpoint, f"{what}: {reason(error)}") from error
        raise UserError(f"Cannot read {what} in {checkpoint}: {reason(error)}") from error


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise UserError(
            f"Cannot write {path}: {reason(error)}\n"
            "Check the free space and the permissions there. Other checkpoints are untouched."
        ) from error


def is_whole(path: epath.Path) -> bool:
    return UNFINISHED not in path.name and (is_local(path) or (path / COMMIT_FILE).exists())


def clear_attempts(path: epath.Path) -> None:
    """Removes what killed attempts to write `path` left on a local disk."""
    for sibling in path.parent.iterdir() if path.parent.exists() else ():
        if re.fullmatch(rf"{re.escape(path.name)}\.[0-9a-f]{{8}}{re.escape(UNFINISHED)}", sibling.name):
            remove(sibling)


def stage(path: epath.Path) -> epath.Path:
    """Makes the folder to write `path` in."""
    if path.exists() and is_whole(path):
        raise UserError(f"{path} already exists. Choose a new folder, or remove that one.")
    if is_local(path):
        clear_attempts(path)
    elif (path / _CLAIM_FILE).exists():
        remove(path)
    elif path.exists():
        raise UserError(f"{path} holds other files. Choose a new folder.")
    staging = _unfinished_name(path) if is_local(path) else path
    write_files(staging, {_CLAIM_FILE: b""})
    return staging


def publish(staging: epath.Path, path: epath.Path, commit_text: bytes) -> None:
    # Fails if a second writer cleared this folder meanwhile, in which case only a part of it is here.
    (staging / _CLAIM_FILE).unlink()
    write_files(staging, {COMMIT_FILE: commit_text})
    if is_local(path):
        os.rename(staging, path)
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: epath.Path) -> None:
    """Removes a folder in such a way that a kill halfway leaves nothing that passes for a checkpoint."""
    if is_local(path):
        path = path.rename(_unfinished_name(path))
    else:
        (path / COMMIT_FILE).unlink(missing_ok=True)
    if is_local(path) and os.path.islink(path):
        path.unlink()
    else:
        path.rmtree()


def abandon(staging: epath.Path) -> None:
    """Frees the space of a failed write, without hiding its error behind another."""
    with contextlib.suppress(OSError):
        staging.rmtree()


def _unfinished_name(path: epath.Path) -> epath.Path:
    name = re.sub(rf"\.[0-9a-f]{{8}}{re.escape(UNFINISHED)}$", "", path.name)
    return path.parent / f"{name}.{secrets.token_hex(4)}{UNFINISHED}"
