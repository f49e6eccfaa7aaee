"""Folders that are built once, named by what they were built from, and never seen half-written."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from jaxlayout.data.files import reading
from jaxlayout.errors import UserError

_FORMAT = 1  # Raise it when the same input would give other files.
_SIZES = "sizes.json"
_LARGE_BYTES = 16 << 20


def cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("JAXLAYOUT_CACHE") or Path(shared, "jaxlayout")).expanduser().absolute()


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def cached(kind: str, files: Sequence[Path], settings: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for the contents of `files` and for `settings`."""
    stamps = [_stamp(file) for file in files]

    def build_unchanged(folder: Path) -> None:
        build(folder)
        for file, stamp in zip(files, stamps, strict=True):
            if _stamp(file) != stamp:
                raise UserError(f"{file} changed while it was being read. Run again once it is complete.")

    return _entry(kind, [[_digest(file) for file in files], settings], build_unchanged)


def _entry(kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    folder = cache_folder() / kind / fingerprint([_FORMAT, key])
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            if _locked(lock):
                for killed in folder.parent.glob(f"{folder.name}*.partial"):
                    shutil.rmtree(killed, ignore_errors=True)
            if not _is_whole(folder):  # Another process may have built it while we waited.
                _publish(folder, build)
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {cache_folder()}: {error.strerror or error}. "
            "Set JAXLAYOUT_CACHE to a writable folder with enough room."
        ) from None
    return folder


def _locked(file: IO[str]) -> bool:
    """False on a file system without locks, where every process builds for itself."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _publish(folder: Path, build: Callable[[Path], None]) -> None:
    """A mounted bucket renames no folder, so the files move one by one, and the list of them last."""
    draft = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    draft.mkdir()
    try:
        build(draft)
        (draft / _SIZES).write_text(json.dumps({file.name: file.stat().st_size for file in draft.iterdir()}))
        for file in draft.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if not _is_whole(folder):  # Or another process is reading its own.
            folder.mkdir(exist_ok=True)
            for file in sorted(draft.iterdir(), key=lambda file: file.name == _SIZES):
                file.replace(folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _SIZES).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _stamp(file: Path) -> tuple[int, int, int, int]:
    with reading(file):
        status = file.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _digest(file: Path) -> str:
    """The hash of a file's content. A large file is read again only after it has been touched."""

    def compute() -> str:
        with reading(file), file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def note(folder: Path) -> None:
        (folder / "sha256").write_text(compute())

    stamp = _stamp(file)
    # A file written in the last moments could change again within the same tick of its timestamp.
    if stamp[0] < _LARGE_BYTES or time.time_ns() - stamp[-1] < 2e9:
        return compute()
    return (_entry("digests", [str(file.resolve()), stamp], note) / "sha256").read_text()
