"""A tokenizer's chat template: the text of a chat, and which parts of it the assistant wrote."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

from jaxlayout.data import sandbox
from jaxlayout.data.files import reading
from jaxlayout.data.tokenizing import TokenizerFiles, Unsupplied
from jaxlayout.errors import UserError

Messages = list[dict[str, Any]]

_SECONDS = 5
# Code points that Unicode keeps for a program's own use.
_MARKS = [chr(point) for point in range(0xFDD0, 0xFDF0)]


class _Frame(NamedTuple):
    """What a template writes round a reply."""

    header: str
    """From the end of the user's words to where a model starts to write."""
    lead: str
    """From there to the reply's content, such as an empty block of thought."""
    ending: str
    """From the content's end through the first special token."""


class ChatTemplate(contextlib.AbstractContextManager):
    """Starts a process when it first renders, and ends it on leaving the context."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        settings = files.settings("tokenizer_config.json")
        with contextlib.suppress(Unsupplied):
            settings = files.settings("special_tokens_map.json") | settings
        self.source = _source(files, settings)
        named = {
            key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()
        }
        self.variables = {k: v for k, v in named.items() if k.endswith("_token") and isinstance(v, str)}
        self._process: Any = None

    def __exit__(self, *_: Any) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def render(self, messages: Messages, where: str, prompt: bool = False) -> str:
        """With `prompt`, the text goes on to where the assistant would start to write."""
        request = {"messages": messages, "add_generation_prompt": prompt, "tools": None, "documents": None}
        if self._process is None:
            self._start()
        with contextlib.suppress(BrokenPipeError):  # Its status says why.
            print(json.dumps(self.variables | request, default=str), file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            reply = json.loads(line)
        elif (status := self._process.wait()) == -signal.SIGPROF:
            reply = {"error": f"it takes over {_SECONDS} seconds"}
        else:
            reply = {"error": f"its process ended with status {status}"}
        if "error" in reply:
            raise UserError(
                f"{where}: the chat template of {self._files.name} fails: {reply['error'].rstrip('.')}. "
                "Mend the chat, or use another template."
            )
        return reply["text"]

    def turns(self, messages: Messages, where: str) -> tuple[str, list[tuple[int, int]]]:
        """The chat's text, and where each of the assistant's turns starts and stops, with its end token.

        They are found by rendering the chat again with marks round their content.
        """
        text = self.render(messages, where)
        opening, closing, *_ = [mark for mark in _MARKS if mark not in text] + _MARKS
        marked = self.render([_marked(message, opening, closing) for message in messages], where)
        *parts, _ = marked.split(closing)
        if not parts or marked.replace(opening, "").replace(closing, "") != text:
            raise UserError(
                f"{where}: the chat template of {self._files.name} drops or rewrites the assistant's words, "
                "so they cannot be found in its text. Mend the chat, or use another template."
            )
        (header, lead, ending), turns, at = self._frame, [], 0
        for part in parts:
            before, found, _ = part.partition(opening)  # A template may cut off the start, as with thoughts.
            start, stop = at + len(before), at + len(part) - part.count(opening)
            _, has_header, gap = before.rpartition(header) if header else ("", "", "")
            if has_header and (not found or gap.strip() in ("", lead.strip())):
                start -= len(gap)
            elif not found:
                raise UserError(f"{where}: cannot tell where the chat template starts the assistant's turn.")
            end = re.compile(rf"\s*?{re.escape(ending)}|\s*(?:{self._special})").match(text, stop)
            turns.append((start, end.end() if end else stop))
            at = stop
        return text, turns

    @property
    def end_token(self) -> str | None:
        """The special token that ends the assistant's turn."""
        found = re.search(self._special, self._frame.ending)
        return found[0] if found else None

    @functools.cached_property
    def _special(self) -> str:
        """A pattern for any token that the tokenizer keeps whole."""
        with reading(self._files.file):
            added = json.loads(self._files.file.read_bytes()).get("added_tokens") or ()
        words = sorted((token["content"] for token in added if token["content"].strip()), key=len)
        return "|".join(map(re.escape, reversed(words))) or "(?!)"

    @functools.cached_property
    def _frame(self) -> _Frame:
        question, answer = _MARKS[:2]
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        where = "A chat of one question and one answer"
        asked = self.render(chat[:1], where, prompt=True).rpartition(question)[2]
        between, _, after = self.render(chat, where).rpartition(question)[2].partition(answer)
        header, special = os.path.commonprefix([asked, between]), re.search(self._special, after)
        return _Frame(header, between[len(header) :], after[: special.end()] if special else after)

    def _start(self) -> None:
        if find_spec("jinja2") is None:
            raise UserError("Chat templates need the package jinja2. Run: pip install 'jaxlayout[hf]'")
        command = [sys.executable, "-P", sandbox.__file__, str(_SECONDS)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        print(json.dumps(self.source), file=self._process.stdin)


def _marked(message: dict[str, Any], opening: str, closing: str) -> dict[str, Any]:
    """The marks go inside the content's white space, which many templates trim."""
    if message["role"] != "assistant":
        return message
    content = message["content"]
    words = content.strip()
    at = content.index(words)
    return message | {"content": f"{content[:at]}{opening}{words}{closing}{content[at + len(words) :]}"}


def _source(files: TokenizerFiles, settings: dict[str, Any]) -> str:
    source = settings.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    file = None
    with contextlib.suppress(Unsupplied):
        file = files.beside("chat_template.jinja")
    if file:
        try:
            with reading(file):
                source = file.read_text("utf-8-sig")
        except UnicodeError:
            raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(source, str) or not source:
        raise UserError(
            f"data.tokenizer={files.name} has no chat template, which data.messages needs. Name the "
            "tokenizer of a model made for chat (often NAME-Instruct), or a folder with chat_template.jinja."
        )
    if len(source) > sandbox.SPARE_CHARACTERS:
        raise UserError(f"The chat template of {files.name} is over {sandbox.SPARE_CHARACTERS:,} characters.")
    return source
