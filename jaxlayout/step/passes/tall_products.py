"""Large products of many rows with a weight, arranged so that the CPU's compiler does less around them.

It computes a cheap value again for each consumer, which makes the gradient of a residual stream cost the
square of the depth. And it transposes all the rows for a weight's gradient, which defeats the cache.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxlayout.trace.graph import Op, Value, every
from jaxlayout.trace.primitives import SUMS
from jaxlayout.trace.replay import edited

SCOPE = "jaxlayout.stored"
LARGE = 1 << 16
"""Elements on one device."""
_FEWEST_ROWS, _MOST_PIECES = 256, 8
_PLAIN = (((1,), (0,)), ((), ()))


def stored(array: Any) -> Any:
    """Computed once, and so is its gradient."""
    with jax.named_scope(SCOPE):
        return jax.lax.optimization_barrier(array)


def store_shared(ops: list[Op], devices: int) -> list[Op]:
    """Sums with a product's result, as in a residual stream, and what is joined, as rotated halves are."""
    products: set[Value] = {op.outputs[0] for op in every(ops) if op.name == "dot_general"}

    def edit(op: Op, _: Any) -> list[Op] | None:
        is_shared = op.name == "concatenate" or (op.name in SUMS and not products.isdisjoint(op.inputs))
        if not is_shared or op.outputs[0].size < LARGE * devices:
            return None
        same = op.outputs
        return [op, replace(op, name="stored", inputs=same, outputs=same, run=lambda x: [stored(x)])]

    return edited(ops, edit)


def tall_product(dot: Callable[..., jax.Array], rows: jax.Array, columns: jax.Array) -> jax.Array:
    """The columns' gradient is summed from pieces of the rows, if the parts are smaller than the operands."""
    most = min(_MOST_PIECES, len(rows) // max(_FEWEST_ROWS, 2 * min(columns.shape)))
    pieces = next((count for count in range(most, 1, -1) if len(rows) % count == 0), 1)
    return _in_pieces(dot, pieces, rows, columns) if pieces > 1 else dot(rows, columns, _PLAIN)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_pieces(dot: Callable[..., jax.Array], pieces: int, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return dot(rows, columns, _PLAIN)


def _tangent(dot: Callable[..., jax.Array], pieces: int, operands: Any, tangents: Any) -> tuple[Any, Any]:
    (rows, columns), (of_rows, of_columns) = operands, tangents
    terms = [] if isinstance(of_rows, SymbolicZero) else [dot(of_rows, columns, _PLAIN)]
    if not isinstance(of_columns, SymbolicZero):
        rows = stored(rows)
        stacks = rows.reshape(pieces, -1, rows.shape[1]), jnp.stack([of_columns] * pieces)
        terms.append(dot(*stacks, (((2,), (1,)), ((0,), (0,)))).reshape(len(rows), -1))
    return dot(rows, columns, _PLAIN), stored(sum(terms[1:], terms[0]))


_in_pieces.defjvp(_tangent, symbolic_zeros=True)
