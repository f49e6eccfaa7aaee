"""What the processes of a run do as one: a job on process 0, and checking that they mean the same run."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxlayout.checkpoint.peers import Peers
from jaxlayout.config.parse import plain
from jaxlayout.config.schema import Config
from jaxlayout.errors import UserError, listed


def on_first(job: Callable[[], Any]) -> Any:
    """Run `job` on process 0 alone, and give every process its JSON result or its error."""
    return Peers().together(lambda: None, lambda _: job())


def require_same_config(config: Config) -> None:
    shared = {"processes": config.distributed.processes, "timeout": config.distributed.timeout}
    require_same(plain(config) | {"distributed": shared}, "Give every process the same recipe and overrides.")


def require_same(node: Mapping[str, Any], fix: str) -> None:
    """Every process raises unless all hold the same `node`."""

    def compare(each: list[dict[str, str]]) -> None:
        lines: dict[str, str] = {}
        for number, theirs in enumerate(each):
            for key in each[0] | theirs:
                first, other = each[0].get(key, "absent"), theirs.get(key, "absent")
                if first != other:
                    lines.setdefault(key, f"{key} is {first} on process 0, and {other} on process {number}")
        # Rules apply in order and the mesh's axes nest in order, so the same keys are not enough.
        for number, theirs in enumerate(each if not lines else ()):
            for ours, other in zip(each[0], theirs, strict=True):
                if ours != other and not lines:
                    lines[ours] = f"{ours} comes before {other} on process 0, and after it on {number}"
        if lines:
            raise UserError(f"The processes differ:\n{listed(list(lines.values()))}\n{fix}")

    Peers().together(lambda: _by_key(node), compare)


def _by_key(node: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(node, Mapping):
        return {prefix.removesuffix("."): "null" if node is None else repr(node)}
    return {
        key: shown for name, item in node.items() for key, shown in _by_key(item, f"{prefix}{name}.").items()
    }
