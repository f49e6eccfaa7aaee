"""Folders on a disk or an object store: access, atomic publishing, and what a failure means."""

import atexit
import contextlib
import hashlib
import itertools
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

import tensorstore as ts
from etils import epath

from jaxlayout.checkpoint import streaming
from jaxlayout.errors import Damaged, UserError

PathLike = str | os.PathLike[str]

UNFINISHED = ".orbax-checkpoint-tmp"
"""Ends the name of a folder that is being written or removed. Stock Orbax refuses such a folder too."""
ATTEMPT = rf"\.[0-9a-f]{{8}}{re.escape(UNFINISHED)}"
"""What such a name adds to the folder's own."""
COMMIT_FILE = "commit_success.txt"
"""Written last. On an object store, where no rename is atomic, it alone marks a checkpoint as whole."""
_MARK_FILE = "_jaxlayout_unfinished"
"""Lies in a folder that is being filled or emptied under its own name."""
_MISREAD = r"(?s)^.*(?:\\|[\ud800-\udfff]|\.__lock(?=/))[^/]*"
"""A path up to the last name that TensorStore misreads: one with a backslash, not UTF-8, or like a lock's."""
_aliases: dict[str, str] = {}
"""For such paths, the temporary links that TensorStore is given in their place."""
_FAULTS = (OSError, ValueError, NotImplementedError)  # TensorStore raises all three.
_DAMAGE_CODES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")


def is_local(path: PathLike) -> bool:
    return not re.match(r"[a-z][a-z0-9+]*://", os.fspath(path))


def as_path(path: PathLike) -> Path:
    """An address gets `epath`, which has pathlib's methods. It would take a local /gs/x for a bucket."""
    if is_local(path):
        return Path(os.path.expanduser(path))
    if not os.fspath(path).startswith(("gs://", "s3://")):
        raise UserError(f"{path} is no folder that jaxlayout can reach. Give a path, gs://… or s3://….")
    return cast(Path, epath.Path(os.fspath(path)))


def absolute(path: PathLike) -> Path:
    path = as_path(path)
    if not is_local(path):
        return path
    return Path(os.path.realpath(path)) if ".." in path.parts else path.absolute()


def kvstore(folder: Path, below: str = "") -> dict[str, Any]:
    """TensorStore's spec for the files in `folder`, with `below` before each one's name."""
    if not is_local(folder):
        spec = ts.KvStore.Spec(quote(f"{folder}/", safe=":/")).to_json()
        return spec | {"path": spec.get("path", "") + below}
    path = re.sub(_MISREAD, lambda match: _alias(match[0]), f"{folder}/")
    # Each file has one writer, in a folder that is not yet published, so it needs no lock and no rename.
    return {"driver": "file", "path": path + below, "context": {"file_io_locking": {"mode": "non_atomic"}}}


def _alias(folder: str) -> str:
    if not os.path.islink(_aliases.get(folder, "")):
        _aliases[folder] = os.path.join(tempfile.mkdtemp(prefix="jaxlayout-"), "link")
        os.symlink(folder, _aliases[folder])
    return _aliases[folder]


@atexit.register  # On import, so that it runs after the wait for a last save.
def _remove_aliases() -> None:
    for link in _aliases.values():
        shutil.rmtree(os.path.dirname(link), ignore_errors=True)


def read_files(folder: Path, names: list[str]) -> dict[str, bytes | None]:
    """Reads small files side by side. One that is missing gives None."""
    store = ts.KvStore.open(kvstore(folder)).result()
    with reading(folder, "its metadata"):
        reads = [store.read(name) for name in names]
        results = [read.result() for read in reads]
    return {n: r.value if r.state == "value" else None for n, r in zip(names, results, strict=True)}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes small files side by side, and flushes them to the disk."""
    store = ts.KvStore.open(kvstore(folder)).result()
    writes = [store.write(name, content) for name, content in files.items()]
    for write in writes:
        write.exception()  # None may still be running when a failure has the folder removed.
    for write in writes:
        write.result()


def replace_file(path: Path, text: str) -> None:
    """A kill leaves the old text or the new."""
    if is_local(path):
        draft = path.with_name(f".{path.name}.new")
        write_through(draft, "w", text)
        draft.replace(path)
    else:
        path.write_text(text)


def write_through(path: Path, mode: str, text: str) -> None:
    with open(path, mode, encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def reason(error: BaseException) -> str:
    """The message of an error, less the specs and source locations that TensorStore appends."""
    text = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
    return re.sub(r"^[A-Z_]+: ", "", text)


@contextlib.contextmanager
def reading(checkpoint: Path, what: str) -> Iterator[None]:
    """Tells damage from a passing fault, such as a denied permission or a lost connection."""
    try:
        yield
    except _FAULTS as error:
        from_system = re.search(r"os_error_code='(?!2')", str(error))
        if isinstance(error, FileNotFoundError) or (str(error).startswith(_DAMAGE_CODES) and not from_system):
            raise Damaged(checkpoint, f"{what}: {reason(error)}") from error
        raise UserError(f"Cannot read {what} in {checkpoint}: {reason(error)}") from error


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise UserError(
            f"Cannot write to {path}: {reason(error)}\n"
            "Check the free space and the permissions there. Earlier checkpoints are untouched."
        ) from error


def is_whole(path: Path) -> bool:
    if UNFINISHED in path.name:
        return False
    return not _is_marked(path) if is_local(path) else (path / COMMIT_FILE).exists()


def _is_marked(path: Path) -> bool:
    """A folder is empty just before it gets its mark and just after, and then an attempt lies beside it."""
    empty = path.is_dir() and not any(path.iterdir())
    return any(_attempts(path)) if empty else (path / _MARK_FILE).exists()


def _attempts(path: Path) -> list[Path]:
    pattern = re.escape(_stem(path)) + ATTEMPT
    siblings = path.parent.iterdir() if is_local(path) and path.parent.exists() else ()
    return [sibling for sibling in siblings if re.fullmatch(pattern, sibling.name)]


def clear_attempts(path: Path) -> None:
    """Removes what killed attempts to write `path` left."""
    for attempt in [path] * _is_marked(path) + _attempts(path):
        remove(attempt)


def refuse_if_taken(path: Path) -> None:
    if (path.exists() or os.path.islink(path)) and not _is_marked(path):
        raise UserError(f"{path} already exists. Choose a new folder, or remove that one.")


def stage(path: Path) -> Path:
    """Makes the folder to write `path` in."""
    refuse_if_taken(path)
    clear_attempts(path)
    staging = _unfinished_name(path) if is_local(path) else path
    staging.mkdir(parents=True, exist_ok=True)
    try:
        replace_file(staging / _MARK_FILE, "")  # Where no file can be renamed, this fails before any work.
    except OSError:
        abandon(staging)
        raise
    return staging


def publish(staging: Path, path: Path, commit_text: bytes) -> None:
    # Fails if a second writer cleared this folder meanwhile, in which case only a part of it is here.
    (staging / _MARK_FILE).unlink()
    write_files(staging, {COMMIT_FILE: commit_text})
    if is_local(path):
        try:
            move(staging, path)
        except BaseException:
            if _is_marked(path):
                remove(path)
            raise


def move(source: Path, target: Path) -> None:
    """Renames a local folder. A mounted bucket refuses, with one of many codes, so there its files move."""
    try:
        os.rename(source, target)
    except OSError:
        if not source.is_dir():
            raise
        target.mkdir()
        (target / _MARK_FILE).touch()
        sync(target)
        places = {old: target / old.relative_to(source) for old in sorted(source.rglob("*"))}
        folders = [places.pop(old) for old in list(places) if old.is_dir() and not old.is_symlink()]
        for folder in folders:
            folder.mkdir()
        streaming.run_all(((0, partial(os.rename, *pair)) for pair in places.items()), 0, threads=32)
        sync(*folders, target)
        (target / _MARK_FILE).unlink()
        sync(target)
        delete(source)
    sync(target.parent)


def remove(path: Path) -> None:
    """Removes a folder in such a way that a kill halfway leaves nothing that passes for a checkpoint."""
    if not is_local(path):
        (path / COMMIT_FILE).unlink(missing_ok=True)
        return delete(path)
    doomed = _unfinished_name(path)
    try:
        os.rename(path, doomed)
    except OSError:  # As in `move`.
        if path.is_symlink():
            raise
        doomed.mkdir()
        (path / _MARK_FILE).touch()
        for child in sorted(path.iterdir(), key=lambda child: child.name == _MARK_FILE):
            delete(child)
        path.rmdir()
    return delete(doomed)


def abandon(staging: Path) -> None:
    """Frees the space of a failed write, without hiding its error behind another."""
    with contextlib.suppress(OSError):
        delete(staging)


def damaged_name(path: Path) -> Path:
    places = (path.parent / (f"{path.name}.damaged" + f"-{n}" * (n > 1)) for n in itertools.count(1))
    return next(place for place in places if not place.exists())


def sync(*folders: Path) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def delete(path: Path) -> None:
    if not is_local(path):
        epath.Path(path).rmtree()
    elif path.is_symlink() or path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path)


def _unfinished_name(path: Path) -> Path:
    return path.parent / f"{_stem(path)}.{secrets.token_hex(4)}{UNFINISHED}"


def _stem(path: Path) -> str:
    """What the names of attempts on `path` begin with. It leaves room for their ending."""
    name = os.fsencode(re.sub(f"{ATTEMPT}$", "", path.name))
    return os.fsdecode(name) if len(name) <= 224 else hashlib.sha256(name).hexdigest()
