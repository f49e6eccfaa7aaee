"""Data files in a bucket, read in ranges through the `Store`."""

import fnmatch
import glob
import re
from dataclasses import dataclass
from typing import Any, BinaryIO

from jaxlayout import store
from jaxlayout.errors import UserError


@dataclass(frozen=True)
class RemoteFile:
    """As it was listed, with the members of a `Path` that reading needs."""

    listed: store.File

    def __str__(self) -> str:
        return str(self.listed.path)

    @property
    def name(self) -> str:
        return self.listed.path.name

    @property
    def suffix(self) -> str:
        return self.listed.path.suffix

    @property
    def size(self) -> int:
        return self.listed.size

    def resolve(self) -> str:
        return str(self)

    def open(self, mode: str = "rb") -> BinaryIO:
        return store.of(self.listed.path).open(self.listed)

    def has_changed(self) -> bool:
        return store.of(self.listed.path).stat(self.listed.path) != self.listed


def find_remote(entry: str, key: str, suffixes: tuple[str, ...]) -> list[RemoteFile]:
    """By the rules for a disk: `suffixes` chooses among a folder's files, and hidden ones are left out."""
    address: Any = store.as_path(entry)
    bucket = store.of(address)
    if address.is_file():
        return [RemoteFile(bucket.stat(address))]
    in_folder = bucket.walk(address)
    found = in_folder or (bucket.glob(address) if re.search(r"[*?[]", entry) else [])
    pattern = [*map(glob.escape, str(address).split("/"))] if in_folder else str(address).split("/")
    files = [file for file in found if _is_wanted(pattern, str(file.path).split("/"), suffixes)]
    if files:
        return [RemoteFile(file) for file in sorted(files, key=lambda file: str(file.path).split("/"))]
    if in_folder:
        kinds = f" named *{', *'.join(suffixes)}" if any(suffixes) else ""
        raise UserError(f"data.{key}={entry} is a folder with no files{kinds}. Give a file or a glob.")
    raise UserError(f"data.{key}={entry} matches no file.")


def _is_wanted(pattern: list[str], names: list[str], suffixes: tuple[str, ...]) -> bool:
    """Whether the pattern matches the file itself, or a folder in which it is one to take."""
    if not pattern:
        is_hidden = any(name.startswith(".") for name in names)
        return not names or (not is_hidden and names[-1].lower().endswith(suffixes))
    if not names or (names[0].startswith(".") and not pattern[0].startswith(".")):
        return pattern[0] == "**" and _is_wanted(pattern[1:], names, suffixes)
    if pattern[0] == "**":
        return _is_wanted(pattern[1:], names, suffixes) or _is_wanted(pattern, names[1:], suffixes)
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _is_wanted(pattern[1:], names[1:], suffixes)
