"""From the path that a user gives to a list of files."""

import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxlayout import store
from jaxlayout.data.remote import RemoteFile, find_remote
from jaxlayout.errors import UserError, nearest

Paths = str | os.PathLike | Sequence[str | os.PathLike]
DataFile = Path | RemoteFile


def find_files(path: Paths, key: str, suffixes: tuple[str, ...] = ("",)) -> list[DataFile]:
    """The files of a file name, folder, glob or list of them. `suffixes` chooses among a folder's files."""
    entries = list(path) if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    if not entries or not all(isinstance(entry, str | os.PathLike) and entry != "" for entry in entries):
        raise UserError(f"data.{key} must be a file, a folder, a glob or a list of them, not {path!r}.")
    return [file for entry in entries for file in _expand(os.fspath(entry), key, suffixes)]


def find_splits(
    path: Paths, eval_path: Paths | None, suffixes: tuple[str, ...] = ("",)
) -> tuple[list[DataFile], list[DataFile]]:
    """The files to train on and to evaluate on. A folder may hold both: a held-out file is not trained on."""
    files = find_files(path, "path", suffixes)
    if eval_path is None:
        return files, []
    held_out = find_files(eval_path, "eval_path", suffixes)
    same = {file.resolve() for file in held_out}
    files = [file for file in files if file.resolve() not in same]
    if not files:
        raise UserError("data.eval_path holds out every file of data.path. Give it files of its own.")
    return files, held_out


def _expand(entry: str, key: str, suffixes: tuple[str, ...]) -> list[DataFile]:
    if store.is_address(entry):
        with reading(entry):
            return [*find_remote(entry, key, suffixes)]
    name = os.path.expanduser(entry)
    if os.path.isfile(name):
        return [Path(name)]
    if os.path.exists(name) and not os.path.isdir(name):
        raise UserError(f"data.{key}={entry} is no regular file. Data is read twice: save it to a file.")
    files = []
    for match in [name] if os.path.isdir(name) else glob.glob(name, recursive=True):
        files += _walk(match, suffixes) if os.path.isdir(match) else [match]
    if files:
        return [*sorted(set(map(Path, files)))]  # Listing order differs between machines.
    if os.path.isdir(name):
        kinds = f" named *{', *'.join(suffixes)}" if any(suffixes) else ""
        raise UserError(f"data.{key}={entry} is a folder with no files{kinds}. Give a file or a glob.")
    raise UserError(f"data.{key}={entry} matches no file. {_hint(name)}")


def _walk(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        wanted = [name for name in names if not name.startswith(".") and name.lower().endswith(suffixes)]
        files += [os.path.join(parent, name) for name in wanted]
    return files


def _hint(name: str) -> str:
    if name == "None":
        return "YAML spells None as null."
    folder, last = os.path.split(name)
    with contextlib.suppress(OSError):
        for close in nearest(last, os.listdir(folder or ".")):
            return f"The nearest name is {os.path.join(folder, close)}."
    return f"The working directory is {os.getcwd()}."


def size_of(file: DataFile) -> int:
    with reading(file):
        return file.size if isinstance(file, RemoteFile) else file.stat().st_size


def describe(files: Sequence[DataFile]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} (and {len(files) - 1:,} more)"


@contextlib.contextmanager
def reading(file: DataFile | str) -> Iterator[None]:
    """Reports a file that the system will not let us read as the user's problem, not a crash."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {file}: {str(error.strerror or error).rstrip('.')}.") from None
