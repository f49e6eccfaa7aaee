"""Splash attention, the TPU kernel in JAX's Pallas, on one device's rows and heads."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention

from jaxlayout.kernels.grouped import expected, interpreting
from jaxlayout.kernels.sight import Sight

_LANES = 128


class _Band(splash_attention.LocalMask):
    """JAX asks for every block of a mask, to learn whether it is empty or full. The corners tell that."""

    def __getitem__(self, index: Any) -> np.ndarray:
        here, there = index
        behind, ahead = self.window_size
        assert behind is not None and ahead is not None
        least, most = here.start - (there.stop - 1), here.stop - 1 - there.start
        if most < -ahead or least > behind:
            return np.zeros((1, 1), bool)
        return np.ones((1, 1), bool) if -ahead <= least and most <= behind else super().__getitem__(index)


def attend(sight: Sight, query: jax.Array, key: jax.Array, value: jax.Array, segments: Any) -> jax.Array:
    # The kernel's table of blocks lies in scalar memory, so long rows take larger blocks.
    length = query.shape[1]
    block = 1024 if length > 16384 else 512 if length > 2048 or length % 512 == 0 else _LANES
    return sight.padded(functools.partial(_attend, sight, block), block)(query, key, value, segments)


def _attend(
    sight: Sight, block: int, query: jax.Array, key: jax.Array, value: jax.Array, segments: Any
) -> jax.Array:
    rows, length, heads, size = query.shape
    key_heads, inner = key.shape[2], min(block, 512)
    kernel = splash_attention.make_splash_mqa_single_device(
        splash_attention.MultiHeadMask(
            [_Band((length, length), sight.reach(length), 0)] * (heads // key_heads)
        ),
        block_sizes=splash_attention.BlockSizes(block, block, inner, block, block, inner, block, block),
        interpret=interpreting(),
    )
    ids = None if segments is None else splash_attention.SegmentIds(segments, segments)
    scaled = (query.astype(jnp.float32) * size**-0.5).astype(query.dtype)
    grouped = scaled.swapaxes(1, 2).reshape(rows, key_heads, -1, length, size)
    with expected(len(sight.tiles(length, block)) / (length // block) ** 2):
        output = jax.vmap(jax.vmap(kernel, (0, 0, 0, None)))(
            grouped, key.swapaxes(1, 2), value.swapaxes(1, 2), ids
        )
    return output.reshape(rows, heads, length, size).swapaxes(1, 2)
