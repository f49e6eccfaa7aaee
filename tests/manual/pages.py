"""The pages of the manual, and the commands on them."""

import re

from tests.runs import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
_SHELLS = ("sh", "bash", "shell", "console")
_LOOP_OR_LINE = re.compile(r"^for (?s:.*?)^done.*|^[^#\s].*", re.MULTILINE)


def blocks(page):
    """Each fenced block's language, the rest of its first line, and its text."""
    return re.findall(r"^```(\w*) ?(.*)\n((?s:.*?))^```", page.read_text(), re.MULTILINE)


def commands(page):
    """Each line of a shell's block, with a loop as one. In a plain block, the lines that look like one."""
    found = []
    for language, _, text in blocks(page):
        text = re.sub(r"\s*\\\n\s*", " ", text)
        if language in _SHELLS:
            found += _LOOP_OR_LINE.findall(re.sub(r"^[ \t]+", "", text, flags=re.MULTILINE))
        elif language in ("", "text"):
            found += re.findall(r"^(?:\$ )?((?:jaxlayout|python) .*)", text, re.MULTILINE)
    return [part for line in found for part in re.sub(r"\s+# .*", "", line).split(" && ")]


def files():
    """Name to text, for the blocks that have a title."""
    titled = [(label, text) for page in PAGES.values() for _, label, text in blocks(page)]
    return {label.removeprefix("title="): text for label, text in titled if label.startswith("title=")}
