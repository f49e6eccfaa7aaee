"""Finds the repeated blocks of any model, which are what remat and activation rules usually match."""

import re
from collections import Counter

from jaxlayout.step.blueprint import Blueprint

_INDEXED = re.compile(r"(.*?(?:^|[/_]))[0-9]+(?=/|$)")


def block_patterns(blueprint: Blueprint) -> list[str]:
    """Patterns for the outermost numbered modules, or else for the one that holds the most parameters."""
    modules = [path for paths in blueprint.task.modules for path in paths if path]
    numbered = Counter(found[1] for path in modules if (found := _INDEXED.match(path)) and found[0] == path)
    if repeated := [f"{stem}*" for stem, count in numbered.items() if count > 1]:
        return repeated
    parents = [path for path in modules if any(other.startswith(f"{path}/") for other in modules)]

    def held(path: str) -> tuple[int, int]:
        # Of a scan and its body, which hold the same arrays, the body is the block.
        inside = (leaf for leaf in blueprint.state.leaves if leaf.path.startswith(f"params/{path}/"))
        return sum(leaf.bytes for leaf in inside), len(path)

    return [max(parents, key=held)] if parents else []
