"""Documents, tokenised once into the cache and read from there through a memory map."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxlayout.data.cache import cached
from jaxlayout.data.documents import ChatFormat, Document, JsonLinesFormat, TextFormat
from jaxlayout.data.files import describe
from jaxlayout.data.mapped import Mapped
from jaxlayout.data.options import check_name
from jaxlayout.data.templates import ChatTemplate
from jaxlayout.data.tokenizing import Bytes, Characters, Piece, Pretrained, TokenizerFiles
from jaxlayout.errors import UserError
from jaxlayout.progress import progress

Format = TextFormat | JsonLinesFormat

SPAN = np.dtype([("start", "<i8"), ("scored", "<i8"), ("stop", "<i8")])
"""A run of tokens. Those from `scored` on carry loss when they are predicted."""

_SCORED = "scored.bin"
_BATCH_CHARACTERS = 1 << 19
_BATCH_DOCUMENTS = 2048


class Corpus:
    def __init__(self, folder: Path, name: str) -> None:
        facts = json.loads((folder / "corpus.json").read_text())
        self.name = name
        self.key = folder.name
        self.tokens = Mapped.flat(folder / "tokens.bin", facts["dtype"])
        self.documents = Mapped.flat(folder / "documents.bin", SPAN)
        self.scored = Mapped.flat(folder / _SCORED, "?") if (folder / _SCORED).exists() else None
        """For chats: whether each token carries loss."""
        self.vocab_size: int = facts["vocab_size"]
        self.numbering: str = facts["numbering"]
        self.separator_length: int = facts["separator_length"]
        self.documents_by_file: list[int] = facts["documents_by_file"]

    def offset(self, document: int) -> int:
        """The place of a document's first token."""
        return int(self.documents[document]["start"]) if document < len(self.documents) else len(self.tokens)


def tokenised(files: list[Path], form: Format | ChatFormat, tokenizer: str | os.PathLike) -> Corpus:
    name = os.fspath(tokenizer) if isinstance(tokenizer, os.PathLike) else tokenizer
    check_name("tokenizer", name)
    stored = None if name in ("bytes", "chars") else TokenizerFiles(name)
    settings = [dataclasses.asdict(form), [stored.digest, stored.end_token] if stored else name]
    if isinstance(form, ChatFormat):
        if stored is None:
            raise UserError(
                f"data.messages needs a chat template, which data.tokenizer={name} lacks. "
                "Name the tokenizer of a model made for chat, by its hub id or its folder."
            )
        template = ChatTemplate(stored)
        settings.append([template.source, template.variables])

        def build(folder: Path) -> None:
            _write_chats(folder, files, form, Pretrained(stored), template)
    else:

        def build(folder: Path) -> None:
            if stored:
                _write(folder, files, form, Pretrained(stored))
            else:
                _write(folder, files, form, Characters(alphabet(files, form)) if name == "chars" else Bytes())

    return Corpus(cached("tokens", files, settings, build), describe(files))


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def alphabet(files: list[Path], form: Format) -> set[str]:
    letters: set[str] = set()
    with progress("Listing characters", _size(files)) as advance:
        for file in files:
            for document in form.documents(file, advance):
                letters.update(document.prompt)
                for block in document.blocks:
                    letters.update(block)
    return letters


def _dtype(tokenizer: Bytes) -> np.dtype:
    return np.min_scalar_type(max(tokenizer.vocab_size - 1, 0)).newbyteorder("<")


def _write(folder: Path, files: list[Path], form: Format, tokenizer: Bytes) -> None:
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "documents.bin").open("wb") as documents,
        progress("Tokenising", _size(files)) as advance,
    ):
        writer = _Writer(tokens, documents, tokenizer, _dtype(tokenizer))
        documents_by_file = [writer.add(form.documents(file, advance)) for file in files]
        writer.flush()
    _finish(folder, files, tokenizer, documents_by_file, writer.has_text)


def _write_chats(
    folder: Path, files: list[Path], form: ChatFormat, tokenizer: Pretrained, template: ChatTemplate
) -> None:
    """The template writes every special token, so the tokenizer adds none."""
    documents_by_file, written = [0] * len(files), 0
    with (
        template,
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "documents.bin").open("wb") as documents,
        (folder / _SCORED).open("wb") as marks,
        progress("Tokenising", _size(files)) as advance,
    ):
        for number, file in enumerate(files):
            for where, messages in form.chats(file, advance):
                ids, scored = tokenizer.marked(*template.turns(messages, where))
                span = (written, written + scored.argmax() if scored.any() else written + len(ids))
                written += len(ids)
                tokens.write(ids.astype(_dtype(tokenizer)).tobytes())
                marks.write(scored.tobytes())
                documents.write(np.array([*span, written], "<i8").tobytes())
                documents_by_file[number] += 1
    _finish(folder, files, tokenizer, documents_by_file, written > 0)


def _finish(
    folder: Path, files: list[Path], tokenizer: Bytes, documents_by_file: list[int], has_text: bool
) -> None:
    if not has_text:
        raise UserError(f"{describe(files)} is empty: it has no text to train on. Check data.path.")
    facts = {
        "dtype": _dtype(tokenizer).str,
        "vocab_size": tokenizer.vocab_size,
        "numbering": tokenizer.numbering,
        "separator_length": len(tokenizer.separator),
        "documents_by_file": documents_by_file,
    }
    (folder / "corpus.json").write_text(json.dumps(facts))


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
