"""Causal self-attention with grouped queries, within documents and windows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlayout.kernels.self_attention import KERNELS, attention
from jaxlayout.models.cache import Cache
from jaxlayout.models.layers import INIT_STD, linear
from jaxlayout.models.rotary import Rotation, rotate


def require_kernel(model: str, kernel: str) -> None:
    if kernel not in KERNELS:
        raise ValueError(f"{model}: attention must be one of {', '.join(KERNELS)}, not {kernel!r}.")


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
        window: int | None = None,
        std: float = INIT_STD,
        out_std: float,
        kernel: str,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_dim = head_dim
        self.implementation = kernel
        self.query_factor = query_factor
        self.window = window
        self.q = linear(width, heads * head_dim, bias=bias, std=std, rngs=rngs)
        self.k = linear(width, kv_heads * head_dim, bias=bias, std=std, rngs=rngs)
        self.v = linear(width, kv_heads * head_dim, bias=bias, std=std, rngs=rngs)
        self.q_norm: Any = norm(head_dim) if norm else None
        self.k_norm: Any = norm(head_dim) if norm else None
        self.out = linear(heads * head_dim, width, bias=out_bias, std=out_std, rngs=rngs)

    def __call__(
        self,
        x: jax.Array,
        segments: jax.Array | None,
        rotation: Rotation | None = None,
        windowed: jax.Array | bool = True,
        cache: Cache | None = None,
    ) -> jax.Array:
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
            earliest = jnp.where(windowed, cache.places - (self.window - 1), 0) if self.window else None
            mixed = cache.attend(query, key, value, earliest)
        else:
            options: Any = {"window": self.window, "windowed": windowed, "kernel": self.implementation}
            mixed = attention(query, key, value, segments=segments, **options)
        return self.out(mixed.reshape(*x.shape[:-1], -1))
