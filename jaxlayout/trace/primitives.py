"""Counts the floating-point operations of a step's matrix products."""

import math
from typing import Any

from jaxlayout.trace.graph import Op, flatten_jaxpr


def model_flops(traced: Any) -> int:
    """The FLOPs of a traced step over all devices, without what is rematerialised."""
    ops = flatten_jaxpr(traced.jaxpr).ops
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
