"""Paths in the order that people read them, with repeated layers folded into one row."""

import re
from collections.abc import Hashable, Mapping
from typing import Any


def natural_order(path: str) -> list[Any]:
    """A sort key under which blocks/2 comes before blocks/10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", path))]


_INDEX = re.compile(r"(?<=[/_])[0-9]{1,18}(?=/|$)")


def fold(rows: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Group paths that differ only in a layer's index and have equal values. Returns label to paths."""
    groups: dict[Hashable, list[str]] = {}
    for path in sorted(rows, key=natural_order):
        groups.setdefault((_INDEX.sub("\0", path), rows[path]), []).append(path)
    return {_label(paths): paths for paths in groups.values()}


def _label(paths: list[str]) -> str:
    columns = zip(*(_INDEX.findall(path) for path in paths), strict=True)

    def span(_: re.Match) -> str:
        numbers = sorted(set(next(columns)), key=int)
        if len(numbers) == 1:
            return numbers[0]
        if int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1:
            return f"{{{numbers[0]}..{numbers[-1]}}}"
        return f"{{{','.join(numbers)}}}"

    return _INDEX.sub(span, paths[0])
