"""Choosing parameters for Optax by path and rank."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxlayout.layout.paths import flatten, map_with_path
from jaxlayout.layout.patterns import check_patterns, matches


def mask(
    match: str | Sequence[str] = "**", exclude: str | Sequence[str] = (), min_rank: int = 0
) -> Callable[[Any], Any]:
    """An Optax mask: true for parameters of `min_rank` or more that fit `match` and not `exclude`."""
    wanted, unwanted = (
        [patterns] if isinstance(patterns, str) else patterns for patterns in (match, exclude)
    )
    checked = False

    def select(params: Any) -> Any:
        nonlocal checked
        if not checked:
            check_patterns([*wanted, *unwanted], list(flatten(params)), "The optimizer's mask")
            checked = True
        return map_with_path(
            lambda path, array: (
                matches(wanted, path) and not matches(unwanted, path) and array.ndim >= min_rank
            ),
            params,
        )

    return select
