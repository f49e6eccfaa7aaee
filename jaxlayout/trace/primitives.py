"""The kinds of JAX's primitives, and what they cost. `dimensions` has a rule for each that is known."""

import math
from typing import Any

from jaxlayout.trace.graph import Op, executed, read

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
REDUCTIONS = tuple(f"reduce_{kind}" for kind in ("sum", "max", "min", "prod", "and", "or", "xor")) + (
    "argmax",
    "argmin",
)
SCATTERS = ("scatter", *(f"scatter-{kind}" for kind in ("add", "sub", "mul", "min", "max")))
POOLS = (
    *(f"reduce_window{kind}" for kind in ("", "_sum", "_max", "_min")),
    *("select_and_scatter", "select_and_scatter_add", "select_and_gather_add"),
)
RUNNING = ("sort", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
"""These need the whole of one dimension."""
RESIZING = ("slice", "dynamic_slice", "dynamic_update_slice", "pad", "split", "concatenate", "tile")
SUMS = ("add", "add_any")
VIEWS = ("reshape", "squeeze", "transpose")
SPREADS = ("broadcast_in_dim", "iota")
"""Their results are larger than what they are made from."""
REARRANGEMENTS = (*VIEWS, "broadcast_in_dim", "slice", "split", "rev", "convert_element_type")
UNFUSED = (*PRODUCTS, *REDUCTIONS, *POOLS, "gather", "sort", "top_k", "cumsum", "barrier")
"""The compiler stores their results."""
CAST, CONSTRAINT, RESHAPE, BROADCAST = (
    "convert_element_type",
    "sharding_constraint",
    "reshape",
    "broadcast_in_dim",
)


def keeps_operands(op: Op) -> bool:
    """Whether the backward pass needs the operands. A custom rule may, unless it is a whole loss.

    Flax's fp8 quantiser does not. It gets no cotangent, so a checkpoint of its own would drop its new scale.
    """
    if op.name == "custom_vjp_call":
        return op.outputs[0].shape != () and op.outputs[0].dtype.itemsize > 1
    return op.name in PRODUCTS


def picked_dims(op: Op) -> list[int]:
    """The dimensions of its first operand from which it takes one entry, as a layer from a stack."""
    if op.name in ("slice", "dynamic_slice", "split"):
        sizes = zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
        return [dim for dim, (old, new) in enumerate(sizes) if new == 1 < old]
    return [op.params.get("axis", 0)] if op.name in ("take_slice", "unstack") else []


def contracted_dims(op: Op) -> list[tuple[int, int]]:
    """The pairs of dimensions that a plain product sums over."""
    return list(zip(*op.params["dimension_numbers"][0], strict=True)) if op.name == "dot_general" else []


def transposed_operands(op: Op) -> list[int]:
    """A product's operands with free dimensions on both sides of a shared one, which have to be copied."""
    if op.name != "dot_general":
        return []
    found = []
    for place, (value, summed, shared) in enumerate(
        zip(op.inputs, *op.params["dimension_numbers"], strict=True)
    ):
        free = [dim for dim, size in enumerate(value.shape) if size > 1 and dim not in (*summed, *shared)]
        found += [place] * bool(free and any(free[0] < dim < free[-1] for dim in shared))
    return found


def model_flops(traced: Any) -> int:
    """The FLOPs of a traced step over all devices, without what is rematerialised."""
    ops = executed(read(traced.jaxpr)).ops
    return sum(op_flops(op) * op.times for op in ops if not is_recomputed(op))


def is_recomputed(op: Op) -> bool:
    return "rematted_computation" in op.scope


def op_flops(op: Op) -> int:
    """Two for each multiply-add. Attention counts in full, also where a causal mask hides half."""
    if op.name == "dot_general":
        (contracted, _), _ = op.params["dimension_numbers"]
        return 2 * op.outputs[0].size * math.prod(op.inputs[0].shape[dim] for dim in contracted)
    if op.name == "ragged_dot_general":
        numbers = op.params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, shared) = numbers.dot_dimension_numbers
        taken = (*contracted, *shared, *numbers.rhs_group_dimensions)
        columns = (size for dim, size in enumerate(op.inputs[1].shape) if dim not in taken)
        return 2 * op.inputs[0].size * math.prod(columns)
    if op.name == "conv_general_dilated":
        kernel = op.inputs[1]
        features = kernel.shape[op.params["dimension_numbers"].rhs_spec[0]]
        # A strided convolution's gradient is dilated, and the zeros between its inputs are not work.
        return 2 * op.outputs[0].size * kernel.size // max(1, features * math.prod(op.params["lhs_dilation"]))
    if op.name.startswith("dot_product_attention_"):  # cuDNN's kernel
        query, key = op.inputs[:2]
        keys = key.shape[2 if op.params.get("layout") == 1 else 1]
        return (8 if "bwd" in op.name else 4) * query.size * keys
    return 0
