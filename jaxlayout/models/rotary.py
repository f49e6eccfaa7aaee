"""Rotary positions, with Llama 3's scaling for long contexts."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayout.models.arguments import require_positive

Rotation = tuple[jax.Array, jax.Array]
"""Cosines and sines, each (batch or 1, length, 1, head size / 2)."""

SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def checked_scaling(scaling: Mapping[str, float] | None) -> dict[str, float] | None:
    if scaling is None:
        return None
    if not isinstance(scaling, Mapping) or set(scaling) != set(SCALING_KEYS):
        raise ValueError(
            f"Llama: rope_scaling needs exactly the keys {', '.join(SCALING_KEYS)}, not {scaling}."
        )
    require_positive("Llama", **{f"rope_scaling.{key}": scaling[key] for key in SCALING_KEYS})
    if scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
        raise ValueError("Llama: rope_scaling.high_freq_factor must be above rope_scaling.low_freq_factor.")
    return {key: scaling[key] for key in SCALING_KEYS}


def frequencies(head_dim: int, theta: float, scaling: Mapping[str, float] | None) -> tuple[float, ...]:
    """Radians a position for each pair of features, as plain numbers that no cast to bfloat16 reaches."""
    speeds = float(theta) ** -(np.arange(0, head_dim, 2) / head_dim)
    if scaling is not None:
        # Waves that turn often within the original context keep their speed, and those that don't are slowed.
        turns = scaling["original_max_position_embeddings"] * speeds / (2 * np.pi)
        limits = (scaling["low_freq_factor"], scaling["high_freq_factor"])
        speeds = speeds * np.interp(turns, limits, (1 / scaling["factor"], 1))
    return tuple(speeds.tolist())


def rotation_at(positions: jax.Array, speeds: tuple[float, ...]) -> Rotation:
    angles = positions.astype(jnp.float32)[..., None, None] * np.asarray(speeds, np.float32)[None, None, None]
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Feature i pairs with feature i + half, as in Hugging Face's Llama weights."""
    cos, sin = rotation
    first, second = jnp.split(x.astype(jnp.promote_types(x.dtype, jnp.float32)), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
