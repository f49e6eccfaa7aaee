"""What a resharded checkpoint will hold, worked out from metadata: its arrays, their layout, its record."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from jaxlayout.checkpoint import orbax_format
from jaxlayout.checkpoint.blocks import output_chunk
from jaxlayout.checkpoint.contents import Contents, Node, StoredArray
from jaxlayout.checkpoint.stored import Stored
from jaxlayout.config.compose import load_layout
from jaxlayout.config.schema import LayoutConfig
from jaxlayout.errors import UserError, suggestion
from jaxlayout.layout.mesh import planned_sizes
from jaxlayout.layout.patterns import matches, select
from jaxlayout.layout.record import Layout, Leaf, Placement
from jaxlayout.layout.resolver import resolve

_FLOATS = ("float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")


def relayout(
    stored: Stored, overrides: Sequence[str], dtype: str | None, only: Sequence[str], member: int | None
) -> tuple[Contents, dict[str, Any]]:
    """The new contents, and the new record."""
    if dtype is not None and dtype not in _FLOATS:
        raise UserError(f"--dtype {dtype!r} is not a floating dtype. {suggestion(dtype, _FLOATS)}")
    run = stored.run if member is None else _member_run(stored, member)
    contents = _subset(stored.contents, select(only, stored.contents.nodes())) if only else stored.contents
    arrays = {path: _converted(array, dtype, member) for path, array in contents.arrays.items()}
    layout = _resolve(stored, arrays, overrides, member)
    arrays = {path: _chunked(array, layout.arrays[path], layout) for path, array in arrays.items()}
    record = {"step": stored.step, "run": run, "foreign": stored.layout is None, "layout": layout.to_stored()}
    return replace(contents, arrays=arrays), record


def _member_run(stored: Stored, member: int) -> Any:
    if stored.layout is None or stored.layout.ensemble is None:
        raise UserError(f"--member needs an ensemble's checkpoint, and {stored.path} holds a single model.")
    size = stored.layout.ensemble[0]
    if not 0 <= member < size:
        raise UserError(f"--member is {member}, but the ensemble's members are 0 to {size - 1}.")
    run = copy.deepcopy(stored.run) | {"ensemble": None}
    for name, stream in run.get("streams", {}).items():
        if name != "data":
            stream["seed"] += member
    if varied := (stored.run.get("ensemble") or {}).get("optimizer"):
        run["optimizer"] = _with_own_settings(run["optimizer"], varied, member)
    return run


def _with_own_settings(node: Any, varied: Any, member: int) -> Any:
    """The optimizer's config with this member's number from each list in `varied`."""
    if isinstance(varied, list):
        return varied[member]
    for key, inner in varied.items():
        at = int(key) if isinstance(node, list) else key
        node[at] = _with_own_settings(node[at], inner, member)
    return node


def _subset(contents: Contents, kept: Collection[str]) -> Contents:
    nodes = {path: node for path, node in contents.nodes().items() if path in kept}
    empties = {path: node for path, node in contents.empties.items() if path in kept}
    # A list cannot have holes, so None stands in for an element that is left out before a kept one.
    filled = {(node.item, node.keys[: n + 1]) for node in nodes.values() for n in range(len(node.keys))}
    for item, (*parents, last) in sorted(filled, key=str):
        for keys in ((*parents, index) for index in range(last if isinstance(last, int) else 0)):
            if (item, keys) not in filled:
                node = Node(item, keys, orbax_format.NONE)
                empties[node.path(contents.prefixed)] = node
    items = {node.item for node in nodes.values()}
    return replace(
        contents,
        arrays={path: array for path, array in contents.arrays.items() if path in kept},
        strings={path: entry for path, entry in contents.strings.items() if path in kept},
        empties=empties,
        items={item: custom for item, custom in contents.items.items() if item in items},
    )


def _converted(array: StoredArray, dtype: str | None, member: int | None) -> StoredArray:
    if dtype and "float" in array.data_dtype.name and array.node.kind != orbax_format.SCALAR:
        array = replace(array, dtype=dtype, data_dtype=np.dtype(dtype))
    if member is not None:
        array = replace(array, shape=array.shape[1:], data_shape=array.data_shape[1:], chunk=array.chunk[1:])
    return array


def _resolve(
    stored: Stored, arrays: dict[str, StoredArray], overrides: Sequence[str], member: int | None
) -> Layout:
    old = stored.recorded_layout()
    config = load_layout(overrides, old.rules if old else None)
    # All of a foreign tree counts as parameters, so that `params` rules see whole stored paths.
    group = "" if stored.layout else "params/"
    leaves = {}
    for path, array in stored.arrays.items():
        known = {f.name: getattr(old.arrays[path], f.name) for f in fields(Leaf)} if old else {}
        new = arrays.get(path) or _converted(array, None, member)
        known |= {"path": group + path, "shape": new.shape, "dtype": new.dtype, "itemsize": new.itemsize}
        leaves[path] = Leaf(**known)
    needed = {*arrays, *(leaves[path].parent for path in arrays)}
    rules = _excusing(config.layout, [leaf for path, leaf in leaves.items() if path not in arrays])
    ensemble = old.ensemble if old and member is None else None
    layout = resolve(
        [v for p, v in leaves.items() if p in needed], rules, planned_sizes(config.mesh), ensemble
    )
    order = [path for path in (old.arrays if old else arrays) if path in arrays]
    return replace(layout, arrays={path: replace(layout.arrays[group + path], path=path) for path in order})


def _excusing(rules: LayoutConfig, dropped: Sequence[Leaf]) -> LayoutConfig:
    """A rule for arrays that are left out may match nothing, now and in any later reshard."""
    paths = [path.partition("/")[2] for leaf in dropped for path in (leaf.path, *leaf.aliases)]

    def excused(section: Any) -> dict[str, Any]:
        return {
            name: replace(rule, optional=True) if any(matches(rule.match, path) for path in paths) else rule
            for name, rule in section.items()
        }

    return replace(rules, params=excused(rules.params), optimizer=excused(rules.optimizer))


def _chunked(array: StoredArray, placement: Placement, layout: Layout) -> StoredArray:
    shard = placement.shard_shape + array.data_shape[len(array.shape) :]
    chunk = output_chunk(array.data_shape, shard, array.chunk, array.data_dtype.itemsize)
    return replace(array, chunk=chunk, mesh=dict(layout.mesh), spec=placement.spec)
