"""Text and JSON Lines files as a stream of documents. The one place where bytes become text."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

from jaxlayout.data.files import DataFile, reading
from jaxlayout.errors import UserError, suggestion

Advance = Callable[[int], None]
Record = tuple[str, dict[str, Any]]
"""Its file and its line or row, and its fields."""

_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 26
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = ("system", "user", "assistant")
_BESIDE_CONTENT = ("tool_calls", "function_call", "reasoning_content", "thinking")
_JSON_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


class Document(NamedTuple):
    prompt: str
    """Context that carries no loss."""
    blocks: Iterable[str]
    """The text to predict, in parts, since one file may be larger than memory."""

    def characters(self) -> int:
        return len(self.prompt) + sum(map(len, self.blocks))


class Chat(NamedTuple):
    where: str
    messages: list[dict[str, Any]]

    def characters(self) -> int:
        return sum(len(message["content"]) for message in self.messages)


@dataclass(frozen=True)
class TextFormat:
    """Each file is one document."""

    encoding: str

    def documents(self, file: DataFile, advance: Advance, skip: int = 0) -> Iterator[Document]:
        if not skip:
            yield Document("", _blocks(file, self.encoding, advance))


@dataclass(frozen=True)
class _Lines:
    encoding: str

    def records(self, file: DataFile, advance: Advance, skip: int) -> Iterator[Record]:
        """Those after the first `skip`."""
        # Files joined with cat keep their byte order marks.
        lines = (line.removeprefix("\ufeff").strip() for line in _lines(file, self.encoding, advance))
        for number, line in itertools.islice(filter(itemgetter(1), enumerate(lines, 1)), skip, None):
            where = f"{file}, line {number}"
            yield where, _parse(line, where)


@dataclass(frozen=True)
class JsonLinesFormat(_Lines):
    """Each line is one document: the field `text`, after the field `prompt` if that is named."""

    text: str
    prompt: str | None

    def documents(self, file: DataFile, advance: Advance, skip: int = 0) -> Iterator[Document]:
        for where, record in self.records(file, advance, skip):
            prompt = _field(record, self.prompt, where) if self.prompt else ""
            text = _field(record, self.text, where)
            yield Document(prompt, [text[at : at + _BLOCK] for at in range(0, len(text), _BLOCK)])


@dataclass(frozen=True)
class ChatFormat(_Lines):
    """Each line is one chat: the field `messages`."""

    messages: str

    def documents(self, file: DataFile, advance: Advance, skip: int = 0) -> Iterator[Chat]:
        for where, record in self.records(file, advance, skip):
            yield Chat(where, _messages(record, self.messages, where))


def codec_name(encoding: Any) -> str:
    try:
        "".encode(str(encoding))
    except (LookupError, ValueError):
        raise UserError(
            f"data.encoding={encoding} is no text encoding. Try utf-8, utf-16 or cp1252."
        ) from None
    name = codecs.lookup(str(encoding)).name
    return "utf-8-sig" if name == "utf-8" else name


def _blocks(file: DataFile, encoding: str, advance: Advance) -> Iterator[str]:
    """A file's text, with no byte order mark and with \\n for every line end."""
    line, position = 1, 0
    try:
        with reading(file), file.open("rb") as raw:
            binary = gzip.GzipFile(fileobj=raw) if file.suffix.lower() == ".gz" else raw
            # Undecodable bytes come through as surrogates, which lets us say which line has them.
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as stream:
                while block := stream.read(_BLOCK):
                    if position == 0 and "\0" in block[:256]:
                        raise _undecodable(str(file), encoding, "it has NUL bytes, as UTF-16 does")
                    if bad := _find_surrogate(block):
                        line += block.count("\n", 0, bad.start())
                        byte = f"it has the byte 0x{ord(bad[0]) & 0xFF:02x}"
                        raise _undecodable(f"{file}, line {line}", encoding, byte)
                    line += block.count("\n")
                    advance(raw.tell() - position)
                    position = raw.tell()
                    yield block
    except UnicodeError as error:
        raise _undecodable(str(file), encoding, str(error)) from None
    except (EOFError, zlib.error) as error:
        raise UserError(f"{file} is a damaged gzip file ({error}). Fetch or compress it again.") from None


def _find_surrogate(text: str) -> re.Match[str] | None:
    return None if text.isascii() else _SURROGATE.search(text)


def _undecodable(where: str, encoding: str, reason: str) -> UserError:
    return UserError(
        f"{where} is not {encoding.removesuffix('-sig').upper()} text: {reason}. Save it as UTF-8, or set "
        "data.encoding (utf-16 or cp1252 for files from Windows). If it is not text, leave it out."
    )


def _lines(file: DataFile, encoding: str, advance: Advance) -> Iterator[str]:
    unfinished: list[str] = []
    number = 1
    for block in _blocks(file, encoding, advance):
        *finished, rest = block.split("\n")  # Not splitlines: a JSON string may hold U+2028.
        if finished:
            finished[0] = "".join([*unfinished, finished[0]])
            unfinished.clear()
            number += len(finished)
            yield from finished
        unfinished.append(rest)
        if len(unfinished) * _BLOCK > _LONGEST_LINE:
            raise UserError(
                f"{file}, line {number} is longer than {_LONGEST_LINE:,} characters. "
                "Put each document on a line of its own, or read a long text with data=text."
            )
    yield "".join(unfinished)


def _kind(value: Any) -> str:
    other = "a number" if isinstance(value, Number) else f"a {type(value).__name__}"
    return _JSON_KINDS.get(type(value), other)


def _parse(line: str, where: str) -> dict[str, Any]:
    shape = 'JSON Lines has one whole object on each line, as in {"text": "..."}.'
    if line.startswith("["):
        raise UserError(f"{where} starts a JSON list. {shape} Convert a list with: jq -c '.[]' FILE")
    if line.startswith(("```", "#", "//")):
        raise UserError(f"{where} is a comment or a Markdown fence. Remove it. {shape}")
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(f"{where} is not valid JSON. {error.msg}: column {error.colno}. {shape}") from None
    except (RecursionError, ValueError):
        raise UserError(f"{where} is nested too deeply, or has too long a number, to be read.") from None
    if not isinstance(record, dict):
        raise UserError(f"{where} is {_kind(record)}. {shape}")
    return record


def _field(record: dict[str, Any], name: str, where: str) -> str:
    if name not in record:
        raise UserError(
            f"{where} has no field {name!r}. Mend it, or name the field with data.field, with "
            f"data.prompt and data.completion, or for chats with data.messages. "
            f"{suggestion(name, record)}".rstrip()
        )
    value = record[name]
    if not isinstance(value, str):
        kind = _kind(value)
        chats = " For chats, set data.messages." if isinstance(value, list) and name != "content" else ""
        raise UserError(f"{where}: field {name!r} is {kind}, not a string. Mend or remove it.{chats}")
    if bad := _find_surrogate(value):
        raise UserError(
            f"{where}: field {name!r} has \\u{ord(bad[0]):04x}, half of a character. Mend or remove it."
        )
    return value


def _messages(record: dict[str, Any], name: str, where: str) -> list[dict[str, Any]]:
    if name not in record:
        raise UserError(
            f"{where} has no field {name!r}. Mend it, or name the field with data.messages. "
            f"{suggestion(name, record)}".rstrip()
        )
    messages, form = record[name], '{"role": "user", "content": "..."}'
    if not isinstance(messages, list):
        kind = _kind(messages)
        raise UserError(f"{where}: field {name!r} is {kind}, not a list of messages such as {form}.")
    for number, message in enumerate(messages, 1):
        place = f"{where}, message {number}"
        if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
            raise UserError(f"{place} needs a role and a content, as in {form}. Mend or remove it.")
        if message["role"] not in _ROLES:
            raise UserError(f"{place} has the role {message['role']!r:.40}. Use one of {', '.join(_ROLES)}.")
        if apart := [key for key in _BESIDE_CONTENT if message.get(key)]:
            raise UserError(
                f"{place} has {apart[0]}, which would carry no loss. Write that into its content."
            )
        _field(message, "content", place)
    if not any(message["role"] == "assistant" for message in messages):
        raise UserError(f"{where} has no assistant turn, so nothing to learn from. Mend or remove it.")
    return messages
