"""Causal self-attention with grouped queries, within documents and windows."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxlayout.models import cudnn
from jaxlayout.models.cache import Cache
from jaxlayout.models.documents import visible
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
        out_bias: bool,
        norm: Callable[[int], nnx.Module] | None = None,
        query_factor: float = 1.0,
        std: float = INIT_STD,
        out_std: float,
        kernel: str,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_dim = head_dim
        self.implementation = kernel
        self.query_factor = query_factor
        self.q = linear(width, heads * head_dim, bias=bias, std=std, rngs=rngs)
        self.k = linear(width, kv_heads * head_dim, bias=bias, std=std, rngs=rngs)
        self.v = linear(width, kv_heads * head_dim, bias=bias, std=std, rngs=rngs)
        self.q_norm: Any = norm(head_dim) if norm else None
        self.k_norm: Any = norm(head_dim) if norm else None
        self.cudnn_input = CudnnInput()
        self.out = linear(heads * head_dim, width, bias=out_bias, std=out_std, rngs=rngs)

    def __call__(
        self,
        x: jax.Array,
        segments: jax.Array | None,
        rotation: Rotation | None = None,
        earliest: jax.Array | None = None,
        cache: Cache | None = None,
    ) -> jax.Array:
        """`earliest`, (batch or 1, length), is the index of the first token that each one sees."""
        query, key, value = (
            part(x).reshape(*x.shape[:-1], -1, self.head_dim) for part in (self.q, self.k, self.v)
        )
        if self.q_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        if self.query_factor != 1:
            query = query * self.query_factor
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        if cache and cache.places is None:
            cache.fill(key, value)
        if cache and cache.places is not None:
            mixed = cache.attend(query, key, value, earliest)
        elif cudnn.applies(self.implementation, query, masked=segments is not None or earliest is not None):
            mixed = cudnn.attend(self.cudnn_input(query), key, value, segments, earliest)
        else:
            mask = visible(segments, earliest)
            mixed = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)
        return self.out(mixed.reshape(*x.shape[:-1], -1))
