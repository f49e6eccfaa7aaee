"""How two configs differ: those of two processes, or of a checkpoint and the run that resumes it."""

from collections.abc import Iterator, Mapping
from typing import Any


def differences(one: Any, other: Any, ordered: bool = False, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key whose values differ, with both as they are shown."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        one, other = ({str(name): item for name, item in side.items()} for side in (one, other))
        if ordered and one.keys() == other.keys() and list(one) != list(other):
            yield f"the order of {key}", list(one), list(other)
        for name in one | other:
            inner = f"{key}.{name}" if key else name
            yield from differences(one.get(name, "absent"), other.get(name, "absent"), ordered, inner)
    elif one != other and repr(one) != repr(other):  # NaN is not equal to itself.
        yield key, "null" if one is None else one, "null" if other is None else other
