"""The two files that jaxlayout adds to an Orbax checkpoint, and the chain of checksums through them.

The record checks itself, and holds a SHA-256 of every file but the chunks. Each chunk ends in its own
CRC-32C, which TensorStore checks. The chunk list repeats those, so a sound but misplaced chunk fails too.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlayout.checkpoint import filesystem
from jaxlayout.errors import Damaged, UserError

FORMAT_VERSION = 2
RECORD_FILE = "_jaxlayout.json"
CHUNKS_FILE = "_jaxlayout_chunks.json"
COMMIT_TEXT = b"Committed by jaxlayout.\n"

# This envelope is the same in every version, so a flipped bit never reads as a newer format.
_ENVELOPE = b'{"sha256": "%s", "record": %s}'
_BODY_START = len(_ENVELOPE % (b"0" * 64, b"")) - 1


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_digest(path: Path) -> str:
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum.update(block)
    return checksum.hexdigest()


def encode(record: Mapping[str, Any]) -> bytes:
    body = json.dumps({"format": FORMAT_VERSION, **record}).encode()
    return _ENVELOPE % (digest(body).encode(), body)


def is_sealed(path: Path) -> bool:
    """Any of three files says so, since a checkpoint that lost its record must not pass for a foreign one."""
    if (path / RECORD_FILE).exists() or (path / CHUNKS_FILE).exists():
        return True
    return filesystem.read_files(path, [filesystem.COMMIT_FILE])[filesystem.COMMIT_FILE] == COMMIT_TEXT


def read_record(path: Path) -> dict[str, Any]:
    """The record, once it and all the metadata files have passed their checksums."""
    content = filesystem.read_files(path, [RECORD_FILE])[RECORD_FILE]
    if content is None:
        raise Damaged(path, f"{RECORD_FILE} is missing")
    body = content[_BODY_START:-1]
    if content != _ENVELOPE % (digest(body).encode(), body):
        raise Damaged(path, f"{RECORD_FILE} does not match its checksum")
    record = json.loads(body)
    if record["format"] > FORMAT_VERSION:
        raise UserError(
            f"{path} is in checkpoint format {record['format']}, and this jaxlayout reads formats up to "
            f"{FORMAT_VERSION}. Upgrade jaxlayout."
        )
    files = filesystem.read_files(path, list(record["metadata"]))
    _compare(path, record["metadata"], {name: digest(c) for name, c in files.items() if c is not None})
    return record


def read_chunk_checksums(path: Path, record: Mapping[str, Any]) -> dict[str, str]:
    """For each array, eight hex digits a chunk. Checks the files that grow with the data on the way."""
    with filesystem.reading(path, "its checksums"):
        found = {name: file_digest(path / name) for name in record["bulk"] if (path / name).exists()}
        _compare(path, record["bulk"], found)
        return json.loads((path / CHUNKS_FILE).read_bytes())


def _compare(path: Path, expected: Mapping[str, str], found: Mapping[str, str]) -> None:
    if problems := [
        f"{name} does not match its checksum" if name in found else f"{name} is missing"
        for name, checksum in expected.items()
        if found.get(name) != checksum
    ]:
        raise Damaged(path, *problems)


def chunk_file(folder: str, position: tuple[int, ...]) -> str:
    return f"{folder}/" + ".".join(["c", *map(str, position)])


def chunk_checksum(files: Any, name: str) -> str | None:
    """The CRC-32C at the end of a chunk's file, or None if there is no such file."""
    result = files.read(name, byte_range=slice(-4, None)).result()
    return result.value.hex() if result.state == "value" else None
