"""JAX's ragged dot over a batch of rows, made to work under `vmap` and on accelerators.

JAX maps a ragged dot only if every operand is mapped. Both products below take any number of leading
dimensions that all their operands share, so mapping one is calling it again with one more.

The TPU compiler takes only one row of group sizes. The GPU's expands a ragged dot to a masked dense product,
and looks up the wrong dimension when two are contracted. So on both, that dense product is written out here.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.lax import RaggedDotDimensionNumbers

Product = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _mappable(product: Product) -> Product:
    wrapped = jax.custom_batching.custom_vmap(product)

    @wrapped.def_vmap
    def _(size: int, mapped: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(operands, mapped, strict=True)
        stacks = (x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, is_mapped in pairs)
        return wrapped(*stacks), True

    return wrapped


def _by_group(x: jax.Array, sizes: jax.Array) -> jax.Array:
    """(..., tokens, n) as (..., tokens, groups, n), with zeros outside each token's group."""
    ends = sizes.cumsum(axis=-1)[..., None, :]
    token = jax.lax.broadcasted_iota(sizes.dtype, (*x.shape[:-1], 1), x.ndim - 2)
    return jnp.where(((ends - sizes[..., None, :] <= token) & (token < ends))[..., None], x[..., None, :], 0)


@_mappable
def _apply(x: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    n = x.ndim - 3
    shared = tuple(range(n))
    dimensions = RaggedDotDimensionNumbers((((n + 2,), (n + 1,)), (shared, shared)), [n + 1], [n])
    return jax.lax.platform_dependent(
        default=lambda: jnp.einsum("...rtgi,...gio->...rto", _by_group(x, sizes), kernels),
        cpu=lambda: jax.lax.ragged_dot_general(x, kernels, sizes, dimensions),
    )


@_mappable
def _kernel_gradient(x: jax.Array, cotangent: jax.Array, sizes: jax.Array) -> jax.Array:
    n = x.ndim - 3
    shared, tokens = tuple(range(n)), (n, n + 1)
    dimensions = RaggedDotDimensionNumbers(((tokens, tokens), (shared, shared)), [n + 1], [])
    return jax.lax.platform_dependent(
        default=lambda: jnp.einsum("...rtgi,...rto->...gio", _by_group(x, sizes), cotangent),
        cpu=lambda: jnp.moveaxis(jax.lax.ragged_dot_general(x, cotangent, sizes, dimensions), 0, n),
    )


@jax.custom_vjp
def grouped_matmul(x: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
    """(rows, tokens, in) times (groups, in, out). `sizes`, (rows, groups), gives each row's runs."""
    return _apply(x, kernels, sizes)


def _forward(x: jax.Array, kernels: jax.Array, sizes: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _apply(x, kernels, sizes), (x, kernels, sizes)


def _backward(saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, kernels, sizes = saved
    return _apply(cotangent, kernels.swapaxes(-1, -2), sizes), _kernel_gradient(x, cotangent, sizes), None


grouped_matmul.defvjp(_forward, _backward)
