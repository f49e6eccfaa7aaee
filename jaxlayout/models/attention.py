"""Causal self-attention with grouped queries, within documents."""

import jax
from flax import nnx

from jaxlayout.models import cudnn
from jaxlayout.models.layers import INIT_STD, linear
from jaxlayout.models.rotary import Rotation, rotate

KERNELS = ("auto", "xla", "cudnn")


def require_kernel(model: str, kernel: str) -> None:
    if kernel not in KERNELS:
        raise ValueError(f"{model}: attention must be one of {', '.join(KERNELS)}, not {kernel!r}.")


class CudnnInput(nnx.Module):
    """Passes on the queries, whose split cuDNN's kernel follows as far as it can. A rule can match it."""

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
        std: float = INIT_STD,
        out_std: float,
        kernel: str,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_dim = head_dim
        self.implementation = kernel
        self.q = linear(width, heads * head_dim, bias=bias, std=std, rngs=rngs)
        self.k = linear(width, kv_heads * head_dim, bias=bias, std=std, rngs=rngs)
        self.v = linear(width, kv_heads * head_dim, bias=bias, std=std, rngs=rngs)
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
        if cudnn.applies(self.implementation, query, packed=segments is not None):
            mixed = cudnn.attend(self.cudnn_input(query), key, value, segments)
        else:
            mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
            mixed = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)
        return self.out(mixed.reshape(*x.shape[:-1], -1))
