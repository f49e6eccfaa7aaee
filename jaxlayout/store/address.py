"""A path in a bucket. It is no URL: `#`, `?` and `%41` are letters of its name."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from jaxlayout.errors import UserError


@dataclass(frozen=True, order=True)
class Address:
    scheme: str
    bucket_name: str
    key: str
    connect: Callable[["Address"], Any] = field(compare=False, repr=False)
    listed_as_folder: bool | None = field(default=None, compare=False, repr=False)
    """What the listing that gave this address showed, which saves asking again."""

    @classmethod
    def parse(cls, text: str, connect: Callable[["Address"], Any]) -> "Address":
        scheme, _, rest = text.partition("://")
        name, _, key = rest.partition("/")
        if "@" in name:  # The text is not repeated, since that would show the keys.
            raise UserError(f"A {scheme}:// address takes no keys. Give them in the environment.")
        if scheme not in ("gs", "s3"):
            raise UserError(f"{text} is nothing that jaxlayout can reach. Give a path, gs://… or s3://….")
        if not re.fullmatch(r"[\w.-]{3,222}", name, re.ASCII):
            raise UserError(f"{text} names no bucket. Write {scheme}://BUCKET/FOLDER.")
        if ".." in key.split("/") or re.search(r"[\x00-\x1f\x7f\\\ud800-\udfff]", key):
            raise UserError(f"{text} has '..', a backslash or a character that is not text. Leave that out.")
        return cls(scheme, name, "", connect) / key

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket_name}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "Address":
        return self._at("/".join(part for part in f"{self.key}/{name}".split("/") if part not in ("", ".")))

    def _at(self, key: str) -> "Address":
        return replace(self, key=key, listed_as_folder=None)

    @property
    def bucket(self) -> Any:
        return self.connect(self)

    @property
    def prefix(self) -> str:
        """What the keys below this one begin with."""
        return self.key and f"{self.key}/"

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> "Address":
        return self._at(posixpath.dirname(self.key))

    def with_name(self, name: str) -> "Address":
        return self.parent / name

    def resolve(self) -> "Address":
        return self

    def is_file(self) -> bool:
        return bool(self.key) and self.bucket.has(self)

    def is_dir(self) -> bool:
        if self.listed_as_folder is not None:
            return self.listed_as_folder
        return not self.key or bool(self.bucket.names(self))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["Address"]:
        children = {name.partition("/")[0]: "/" in name for name in self.bucket.names(self)}
        return (replace(self / name, listed_as_folder=is_folder) for name, is_folder in children.items())

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder exists as soon as a file is in it."""

    def read_bytes(self) -> bytes:
        return self.bucket.read(self)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, content: bytes) -> None:
        self.bucket.write_files(self.parent, {self.name: content})

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        self.write_bytes(text.encode(encoding))

    def unlink(self, missing_ok: bool = True) -> None:
        self.bucket.write_files(self.parent, {self.name: None})
