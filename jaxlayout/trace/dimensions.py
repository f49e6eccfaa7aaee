"""Which dimensions of an operation's operands and results run along each other."""

from collections.abc import Callable, Hashable

from jaxlayout.trace.graph import Op

Labels = tuple[Hashable, ...]
"""A name for each dimension, or None for one that a device must hold whole.

Dimensions of one name are split alike. A name that no result has is summed over.
"""

REDUCTIONS = (
    "reduce_sum",
    "reduce_max",
    "reduce_min",
    "reduce_prod",
    "reduce_and",
    "reduce_or",
    "argmax",
    "argmin",
)


def labels(op: Op) -> list[Labels]:
    """For each operand, then each result. A reshape has none: see `specs.reshaped`."""
    if op.name in _RULES:
        return _RULES[op.name](op)
    # Elementwise, or unknown: dimensions line up with those of the first result.
    model = op.outputs[0].shape
    along = {op.params.get(key) for key in ("axis", "dimension") if op.name in _NEEDS_WHOLE_AXIS}
    along |= {len(model) - 1} if op.name == "top_k" else set()
    return [
        tuple(
            None if size == 1 or dim in along or not _lines_up(op, value.shape, model, dim) else dim
            for dim, size in enumerate(value.shape)
        )
        for value in (*op.inputs, *op.outputs)
    ]


_NEEDS_WHOLE_AXIS = ("sort", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_RESIZING = ("slice", "dynamic_slice", "dynamic_update_slice", "pad", "split", "concatenate")


def _lines_up(op: Op, shape: tuple[int, ...], model: tuple[int, ...], dim: int) -> bool:
    if dim >= len(model) or model[dim] == 1:
        return False
    return shape[dim] == model[dim] or (op.name in _RESIZING and len(shape) == len(model))


def _dims(op: Op, operand: int = 0) -> Labels:
    return tuple(range(len(op.inputs[operand].shape)))


def _product(op: Op, numbers: tuple, groups: tuple[int, ...] = ()) -> list[Labels]:
    (left_summed, right_summed), (left_shared, right_shared) = numbers
    left = _dims(op)
    paired = dict(zip((*right_summed, *right_shared), (*left_summed, *left_shared), strict=True))
    right = tuple(paired.get(dim, ("right", dim)) for dim in range(len(op.inputs[1].shape)))
    free = [dim for dim in left if dim not in (*left_summed, *left_shared)]
    free += [label for dim, label in enumerate(right) if dim not in paired and dim not in groups]
    return [left, right, (*left_shared, *free)]


def _ragged_product(op: Op) -> list[Labels]:
    numbers = op.params["ragged_dot_dimension_numbers"]
    left, right, result = _product(op, numbers.dot_dimension_numbers, tuple(numbers.rhs_group_dimensions))
    grouped = ("group",) * (len(op.outputs[0].shape) - len(result))
    return [left, right, (*left[: len(op.inputs[2].shape) - 1], None), (*grouped, *result)]


def _convolution(op: Op) -> list[Labels]:
    plain = op.params["feature_group_count"] == op.params["batch_group_count"] == 1
    summed = "in" if plain else None
    names: list[Labels] = [("batch", summed), ("out", summed), ("batch", "out")]
    if op.params["feature_group_count"] > 1:
        names[0] = ("batch", "out")
    elif not plain:  # The gradient of a grouped convolution's kernel.
        names = [("out", "in"), ("out", "in"), (None, "out")]
    return [
        tuple(dict(zip(order, pair, strict=False)).get(dim) for dim in range(len(order)))
        for order, pair in zip(op.params["dimension_numbers"], names, strict=True)
    ]


def _indexing(op: Op, taken: int, window: tuple, dropped: tuple, shared: tuple, index_shared: tuple) -> list:
    """The labels of an indexed array, of its indices, and of what is taken from it or put into it."""
    array, pieces = op.inputs[0].shape, (*op.inputs, *op.outputs)[taken].shape
    places = dict(zip(index_shared, shared, strict=True))
    indices = [places.get(dim, ("index", dim)) for dim in range(len(op.inputs[1].shape) - 1)]
    kept, remaining = (dim for dim in range(len(array)) if dim not in (*dropped, *shared)), iter(indices)
    taken_labels = []
    for dim, size in enumerate(pieces):
        label = next(kept) if dim in window else next(remaining)
        taken_labels.append(None if isinstance(label, int) and size != array[label] else label)
    return [_dims(op), (*indices, None), tuple(taken_labels)]


def _gather(op: Op) -> list[Labels]:
    n = op.params["dimension_numbers"]
    shared = (n.operand_batching_dims, n.start_indices_batching_dims)
    return _indexing(op, 2, n.offset_dims, n.collapsed_slice_dims, *shared)


def _scatter(op: Op) -> list[Labels]:
    n = op.params["dimension_numbers"]
    shared = (n.operand_batching_dims, n.scatter_indices_batching_dims)
    return [*_indexing(op, 2, n.update_window_dims, n.inserted_window_dims, *shared), _dims(op)]


def _broadcast(op: Op) -> list[Labels]:
    sizes = zip(op.params["broadcast_dimensions"], op.inputs[0].shape, strict=True)
    return [tuple(None if size == 1 else dim for dim, size in sizes), tuple(range(len(op.outputs[0].shape)))]


def _without(key: str) -> Callable[[Op], list[Labels]]:
    return lambda op: [_dims(op), tuple(dim for dim in _dims(op) if dim not in op.params[key])]


def _joined(op: Op) -> list[Labels]:
    """`jnp.stack`, and its inverse."""
    axis, rank = op.params["axis"], max(len(value.shape) for value in (*op.inputs, *op.outputs))
    whole = tuple(None if dim == axis else dim for dim in range(rank))
    part = tuple(dim for dim in whole if dim is not None)
    return [whole if len(value.shape) == rank else part for value in (*op.inputs, *op.outputs)]


_RULES: dict[str, Callable[[Op], list[Labels]]] = {
    "dot_general": lambda op: _product(op, op.params["dimension_numbers"]),
    "ragged_dot_general": _ragged_product,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    **dict.fromkeys(("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max"), _scatter),
    "broadcast_in_dim": _broadcast,
    "transpose": lambda op: [_dims(op), tuple(op.params["permutation"])],
    "squeeze": _without("dimensions"),
    **dict.fromkeys(REDUCTIONS, _without("axes")),
    "stack": _joined,
    "unstack": _joined,
    "take_slice": lambda op: [(None, *_dims(op)[1:]), _dims(op)[1:]],
    "collect": lambda op: [_dims(op), (None, *_dims(op))],
}
