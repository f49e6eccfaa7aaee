"""Paths of arrays and modules, and the patterns that match them."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from jaxlayout.errors import UserError, nearest


def matches(patterns: Iterable[str], path: str) -> bool:
    """`*` stands for text within one segment, and `**` for any number of segments."""
    segments = path.split("/") if path else []
    return any(_match(pattern, segments) for pattern in patterns)


def _match(pattern: str, segments: list[str]) -> bool:
    # Tracking how many segments can have been consumed keeps any pattern from backtracking.
    reached = {0}
    for part in _compiled(pattern):
        if part is None:
            reached = set(range(min(reached), len(segments) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(segments) and part(segments[n])}
        if not reached:
            return False
    return len(segments) in reached


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str) -> list[Callable[[str], Any] | None]:
    def segment(part: str) -> Callable[[str], Any]:
        first, *rest = map(re.escape, part.split("*"))
        middle = "".join(f"(?>.*?{text})" for text in rest[:-1])
        return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL).fullmatch

    return [None if part == "**" else segment(part) for part in pattern.split("/")] if pattern else []


def nearest_paths(patterns: Iterable[str], paths: Iterable[str]) -> str:
    """A sentence that offers the paths most like patterns that matched none."""
    wanted = " ".join(patterns).replace("**/", "").replace("*", "")
    depth = wanted.count("/") + 1
    by_tail: dict[str, str] = {}
    for path in paths:
        by_tail.setdefault("/".join(path.split("/")[-depth:]), path)
    close = [by_tail[tail] for tail in nearest(wanted, by_tail, count=3)]
    return f"The nearest paths are {', '.join(close)}." if close else "There are no paths to match."


def flatten(tree: Any) -> dict[str, Any]:
    """A pytree's leaves by path, in the tree's own order."""
    import jax

    flat = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        if path in flat:
            raise UserError(f"Two arrays have the path {path}. Rename one, so that no name holds a '/'.")
        flat[path] = leaf
    return flat


def map_with_path(function: Callable[[str, Any], Any], tree: Any) -> Any:
    import jax

    return jax.tree.unflatten(jax.tree.structure(tree), [function(*item) for item in flatten(tree).items()])


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts from leaves by path."""
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = leaf
    return tree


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
