"""Collects a layout's mistakes, so that one message reports them all."""

from collections.abc import Hashable

from jaxlayout.errors import UserError


class Mistakes:
    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[str, list[str], str]] = {}

    def add(self, message: str) -> None:
        self._found[message] = (message, [], "")

    def add_for(self, path: str, headline: str, kind: str, detail: str) -> None:
        """A mistake with one array. Those of one headline and kind are told once, with a count."""
        self._found.setdefault((headline, kind), (headline, [], detail))[1].append(path)

    @property
    def count(self) -> int:
        return len(self._found)

    def raise_any(self) -> None:
        messages = []
        for headline, paths, detail in self._found.values():
            more = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
            messages.append(f"{headline} {paths[0]}{more}.\n{detail}" if paths else headline)
        if len(messages) > 1:
            messages.insert(0, f"The layout has {len(messages)} mistakes.")
        if messages:
            raise UserError("\n\n".join(messages))
