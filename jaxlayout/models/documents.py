"""Rows that hold several documents, told apart by a segment id for each token."""

import jax
import jax.numpy as jnp


def _document_starts(segments: jax.Array) -> jax.Array:
    """For each token, the index in its row of its document's first token."""
    index = jnp.arange(segments.shape[1])[None]
    opens = segments != jnp.roll(segments, 1, axis=1)
    return jax.lax.cummax(jnp.where(opens, index, 0), axis=1)


def token_positions(length: int, segments: jax.Array | None, positions: jax.Array | None) -> jax.Array:
    """The given positions, or else a count that starts again with each document."""
    if positions is not None:
        return positions
    index = jnp.arange(length)[None]
    return index if segments is None else index - _document_starts(segments)


def document_mean(values: jax.Array, segments: jax.Array | None) -> jax.Array:
    """Replaces each token's vector in (batch, length, n) with the mean over its document."""
    if segments is None:
        return jnp.broadcast_to(values.mean(axis=1, keepdims=True), values.shape)

    def one_row(row: jax.Array, starts: jax.Array) -> jax.Array:
        totals = jax.ops.segment_sum(row, starts, len(row))
        lengths = jax.ops.segment_sum(jnp.ones_like(row[:, :1]), starts, len(row))
        return totals[starts] / lengths[starts]

    return jax.vmap(one_row)(values, _document_starts(segments))
