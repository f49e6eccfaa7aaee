"""Causal self-attention with grouped queries, within documents."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlayout.models.layers import linear
from jaxlayout.models.rotary import Rotation, rotate

KERNELS = ("auto", "xla", "cudnn")


def require_kernel(model: str, kernel: str) -> None:
    if kernel not in KERNELS:
        raise ValueError(f"{model}: attention must be one of {', '.join(KERNELS)}, not {kernel!r}.")


def _cudnn_obstacle(query: jax.Array, packed: bool) -> str | None:
    _, length, _, head_dim = query.shape
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {query.dtype} (set train.compute_dtype=bfloat16)"
    if head_dim % 8 or head_dim > 128:
        return f"it needs a head size that is a multiple of 8, up to 128, not {head_dim}"
    if packed and length % 2:
        return f"it needs packed rows of even length, not {length}"
    device = jax.local_devices()[0]
    if "NVIDIA" not in device.device_kind.upper() or float(device.compute_capability) < 8:
        return f"it needs an NVIDIA GPU of the Ampere generation or later, not {device.device_kind}"
    return None


def choose_kernel(kernel: str, query: jax.Array, packed: bool) -> Literal["xla", "cudnn"]:
    if kernel == "xla":
        return "xla"
    obstacle = _cudnn_obstacle(query, packed)
    if obstacle and kernel == "cudnn":
        raise ValueError(f"cuDNN's attention cannot run here: {obstacle}. Or set model.attention=auto.")
    return "xla" if obstacle else "cudnn"


class CudnnInput(nnx.Module):
    """Passes on q, k or v for cuDNN's kernel, which needs whole sequences. A layout rule can match it."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


class Attention(nnx.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        bias: bool,
        out_std: float,
        kernel: str,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_dim = head_dim
        self.implementation = kernel
        self.q = linear(width, heads * head_dim, bias=bias, rngs=rngs)
        self.k = linear(width, kv_heads * head_dim, bias=bias, rngs=rngs)
        self.v = linear(width, kv_heads * head_dim, bias=bias, rngs=rngs)
        self.cudnn_input = CudnnInput()
        self.out = linear(heads * head_dim, width, bias=bias, std=out_std, rngs=rngs)

    def __call__(
        self, x: jax.Array, segments: jax.Array | None, rotation: Rotation | None = None
    ) -> jax.Array:
        query, key, value = (
            part(x).reshape(*x.shape[:-1], -1, self.head_dim) for part in (self.q, self.k, self.v)
        )
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
        kernel = choose_kernel(self.implementation, query, packed=mask is not None)
        if kernel == "cudnn":
            query, key, value = map(self.cudnn_input, (query, key, value))
        mixed = jax.nn.dot_product_attention(
            query, key, value, mask=mask, is_causal=True, implementation=kernel
        )
        return self.out(mixed.reshape(*x.shape[:-1], -1))
