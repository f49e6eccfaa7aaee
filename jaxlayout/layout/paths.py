"""A tree of arrays as a flat dict by path, and back."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxlayout.errors import UserError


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
