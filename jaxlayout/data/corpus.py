"""Documents, tokenised once into the cache and read from there through a memory map."""

import bisect
import contextlib
import dataclasses
import functools
import io
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxlayout.data import fingerprints
from jaxlayout.data.cache import cached
from jaxlayout.data.documents import Chat, ChatFormat, Document, JsonLinesFormat, TextFormat
from jaxlayout.data.files import DataFile, describe, size_of
from jaxlayout.data.mapped import Mapped
from jaxlayout.data.options import check_name
from jaxlayout.data.templates import ChatTemplate
from jaxlayout.data.tokenizing import Bytes, Characters, Piece, Pretrained, TokenizerFiles
from jaxlayout.errors import UserError
from jaxlayout.progress import progress

Format = TextFormat | JsonLinesFormat

SPAN = np.dtype([("start", "<i8"), ("scored", "<i8"), ("stop", "<i8")])
"""A run of tokens. Those from `scored` on carry loss when they are predicted."""

_TOKENS, _DOCUMENTS, _SCORED = "tokens.bin", "documents.bin", "scored.bin"
_BATCH_CHARACTERS = 1 << 19
_BATCH_DOCUMENTS = 2048


class Corpus:
    def __init__(self, folder: Path, name: str) -> None:
        facts = json.loads((folder / "corpus.json").read_text())
        self.name = name
        self.entry, self.key = folder, folder.name
        self.tokens = Mapped.flat(folder / _TOKENS, facts["dtype"])
        self.documents = Mapped.flat(folder / _DOCUMENTS, SPAN)
        self.scored = Mapped.flat(folder / _SCORED, "?") if (folder / _SCORED).exists() else None
        """For chats: whether each token carries loss."""
        self.vocab_size: int = facts["vocab_size"]
        self.numbering: str = facts["numbering"]
        self.separator_length: int = facts["separator_length"]
        self.documents_by_file: list[int] = facts["documents_by_file"]

    def offset(self, document: int) -> int:
        """The place of a document's first token."""
        return int(self.documents[document]["start"]) if document < len(self.documents) else len(self.tokens)

    def digest(self, stop: int) -> str:
        """Of the tokens before `stop`, and of how they form documents."""
        count = bisect.bisect_left(range(len(self.documents)), stop, key=self.offset)
        marks = [] if self.scored is None else [(self.scored, stop)]
        return fingerprints.of_arrays(self.key, [(self.tokens, stop), (self.documents, count), *marks])


class Encoder:
    """A format with its tokenizer, which is loaded only once there is something to encode."""

    def __init__(
        self, files: list[DataFile], form: Format | ChatFormat, tokenizer: str | os.PathLike
    ) -> None:
        name = os.fspath(tokenizer) if isinstance(tokenizer, os.PathLike) else tokenizer
        check_name("tokenizer", name)
        self.form, self._files, self._name = form, files, name
        self._stored = stored = None if name in ("bytes", "chars") else TokenizerFiles(name)
        self._template: ChatTemplate | None = None
        self.settings = [dataclasses.asdict(form), [stored.digest, stored.end_token] if stored else name]
        if isinstance(form, ChatFormat):
            if stored is None:
                raise UserError(
                    f"data.messages needs a chat template, which data.tokenizer={name} lacks. "
                    "Name the tokenizer of a model made for chat, by its hub id or its folder."
                )
            self._template = ChatTemplate(stored)
            self.settings.append([self._template.source, self._template.variables])

    @functools.cached_property
    def tokenizer(self) -> Any:
        if self._stored:
            return Pretrained(self._stored)
        assert not isinstance(self.form, ChatFormat)
        return Characters(alphabet(self._files, self.form)) if self._name == "chars" else Bytes()

    @contextlib.contextmanager
    def writer(self, opened: Callable[[str], BinaryIO]) -> Iterator[Any]:
        """Its `add` takes documents, which go to the files that `opened` gives for their names."""
        tokens, documents = opened(_TOKENS), opened(_DOCUMENTS)
        if self._template:
            with self._template:
                yield _ChatWriter(tokens, documents, opened(_SCORED), self.tokenizer, self._template)
        else:
            yield (writer := _Writer(tokens, documents, self.tokenizer, _dtype(self.tokenizer)))
            writer.flush()

    def in_memory(self, documents: Iterable[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """A `Corpus`'s `tokens`, `documents` and `scored`."""
        parts: defaultdict[str, io.BytesIO] = defaultdict(io.BytesIO)
        with self.writer(parts.__getitem__) as writer:
            writer.add(documents)
        return (
            np.frombuffer(parts[_TOKENS].getvalue(), _dtype(self.tokenizer)),
            np.frombuffer(parts[_DOCUMENTS].getvalue(), SPAN),
            np.frombuffer(parts[_SCORED].getvalue(), "?") if self._template else None,
        )


def tokenised(files: list[DataFile], form: Format | ChatFormat, tokenizer: str | os.PathLike) -> Corpus:
    encoder = Encoder(files, form, tokenizer)
    folder = cached("tokens", files, encoder.settings, lambda draft: _write(draft, files, encoder))
    return Corpus(folder, describe(files))


def alphabet(files: list[DataFile], form: Format) -> set[str]:
    letters: set[str] = set()
    with progress("Listing characters", sum(map(size_of, files))) as advance:
        for file in files:
            for document in form.documents(file, advance):
                letters.update(document.prompt)
                for block in document.blocks:
                    letters.update(block)
    return letters


def _dtype(tokenizer: Bytes) -> np.dtype:
    return np.min_scalar_type(max(tokenizer.vocab_size - 1, 0)).newbyteorder("<")


def _write(folder: Path, files: list[DataFile], encoder: Encoder) -> None:
    with (
        contextlib.ExitStack() as opened,
        encoder.writer(lambda name: opened.enter_context((folder / name).open("wb"))) as writer,
        progress("Tokenising", sum(map(size_of, files))) as advance,
    ):
        documents_by_file = [writer.add(encoder.form.documents(file, advance)) for file in files]
    if not writer.has_text:
        raise UserError(f"{describe(files)} is empty: it has no text to train on. Check data.path.")
    tokenizer = encoder.tokenizer
    facts = {
        "dtype": _dtype(tokenizer).str,
        "vocab_size": tokenizer.vocab_size,
        "numbering": tokenizer.numbering,
        "separator_length": len(tokenizer.separator),
        "documents_by_file": documents_by_file,
    }
    (folder / "corpus.json").write_text(json.dumps(facts))


@dataclasses.dataclass
class _ChatWriter:
    """The template writes every special token, so the tokenizer adds none."""

    tokens: BinaryIO
    documents: BinaryIO
    marks: BinaryIO
    tokenizer: Pretrained
    template: ChatTemplate
    written: int = 0

    @property
    def has_text(self) -> bool:
        return self.written > 0

    def add(self, chats: Iterable[Chat]) -> int:
        count = 0
        for where, messages in chats:
            ids, scored = self.tokenizer.marked(*self.template.turns(messages, where))
            start, self.written = self.written, self.written + len(ids)
            first_scored = start + scored.argmax() if scored.any() else self.written
            self.tokens.write(ids.astype(_dtype(self.tokenizer)).tobytes())
            self.marks.write(scored.tobytes())
            self.documents.write(np.array([start, first_scored, self.written], "<i8").tobytes())
            count += 1
        return count


class _Writer:
    """Encodes a bounded batch of pieces at a time, and notes where each document lies."""

    def __init__(self, tokens: BinaryIO, documents: BinaryIO, tokenizer: Bytes, dtype: np.dtype) -> None:
        self._tokens, self._documents = tokens, documents
        self._tokenizer, self._dtype = tokenizer, dtype
        self._opening = np.array(tokenizer.opening, dtype)
        self._ending = np.array(tokenizer.closing + tokenizer.separator, dtype)
        self._queue: list[Piece | str] = []  # Pieces, and between them the names of SPAN's fields.
        self._queued_characters = 0
        self._written = 0
        self.has_text = False

    def add(self, documents: Iterable[Document]) -> int:
        count = 0
        for document in documents:
            count += 1
            for entry in self._entries(document):
                self._queue.append(entry)
                if isinstance(entry, Piece):
                    self._queued_characters += len(entry.text)
                    self.has_text = self.has_text or not entry.text.isspace()
                if self._queued_characters > _BATCH_CHARACTERS or len(self._queue) > 4 * _BATCH_DOCUMENTS:
                    self.flush()
        return count

    def _entries(self, document: Document) -> Iterator[Piece | str]:
        yield "start"
        if document.prompt:
            yield Piece(document.prompt)
        yield "scored"
        yield from self._tokenizer.pieces(document.blocks)
        yield "stop"

    def flush(self) -> None:
        encoded = iter(self._tokenizer.encode([entry for entry in self._queue if isinstance(entry, Piece)]))
        places = []
        for entry in self._queue:
            if isinstance(entry, Piece):
                self._append(next(encoded))
                continue
            if entry == "stop":
                self._append(self._ending)
            places.append(self._written)
            if entry == "start":
                self._append(self._opening)
        self._documents.write(np.array(places, "<i8").tobytes())
        self._queue.clear()
        self._queued_characters = 0

    def _append(self, ids: np.ndarray) -> None:
        if len(ids):
            self._tokens.write(ids.astype(self._dtype, copy=False).tobytes())
            self._written += len(ids)
