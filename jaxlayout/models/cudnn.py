"""cuDNN's attention kernel: when it applies, and how packed rows get through it under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def obstacle(query: jax.Array, packed: bool) -> str | None:
    """Why the kernel cannot take these queries here, if it cannot."""
    _, length, _, head_dim = query.shape
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {query.dtype} (set train.compute_dtype=bfloat16)"
    if head_dim % 8 or head_dim > 128:
        return f"it needs a head size that is a multiple of 8, up to 128, not {head_dim}"
    if packed and length % 2:
        return f"it needs packed rows of even length, not {length}"
    device = jax.local_devices()[0]
    # Other vendors' GPUs state their capability in another form, such as gfx942.
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not capability.isdecimal() or int(capability) < 8:
        return f"it needs an NVIDIA GPU of the Ampere generation or later, not {device.device_kind}"
    return None


def attend(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None) -> jax.Array:
    return _kernel(query, key, value, None) if mask is None else _masked(query, key, value, mask)


def _kernel(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, implementation="cudnn")


def _mapped_as_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, calls `function` once on more rows. JAX's own rule fails on a mask that heads share."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, mapped: list[bool], *operands: jax.Array) -> tuple[Any, Any]:
        pairs = zip(operands, mapped, strict=True)
        stacks = (x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, is_mapped in pairs)
        results = wrapped(*(x.reshape(-1, *x.shape[2:]) for x in stacks))
        results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def _with_pullback(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> tuple[Any, ...]:
    return jax.vjp(lambda q, k, v: _kernel(q, k, v, mask), query, key, value)


# Both passes make the same forward call, so that the compiler can run it once.
_forward = _mapped_as_rows(lambda *operands: _with_pullback(*operands)[0])
_backward = _mapped_as_rows(lambda cotangent, *operands: _with_pullback(*operands)[1](cotangent))


@jax.custom_vjp
def _masked(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
    return _forward(query, key, value, mask)


_masked.defvjp(
    lambda *operands: (_forward(*operands), operands),
    lambda operands, cotangent: (*_backward(cotangent, *operands), None),
)
