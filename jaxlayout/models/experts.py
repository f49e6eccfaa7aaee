"""A dropless mixture of experts: every token reaches each expert that it chooses."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlayout.models.documents import document_mean
from jaxlayout.models.layers import INIT_STD, linear
from jaxlayout.models.ragged import grouped_matmul


class ExpertLinear(nnx.Module):
    """One matrix for each expert, applied to rows of tokens that are sorted by expert."""

    def __init__(
        self, experts: int, inputs: int, outputs: int, *, std: float = INIT_STD, rngs: nnx.Rngs
    ) -> None:
        self.kernel = nnx.Param(
            nnx.initializers.normal(std)(rngs.params(), (experts, inputs, outputs), jnp.float32)
        )

    def __call__(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        return grouped_matmul(x, self.kernel[...], sizes)


class Experts(nnx.Module):
    def __init__(self, width: int, hidden: int, experts: int, *, out_std: float, rngs: nnx.Rngs) -> None:
        self.gate = ExpertLinear(experts, width, hidden, rngs=rngs)
        self.up = ExpertLinear(experts, width, hidden, rngs=rngs)
        self.down = ExpertLinear(experts, hidden, width, std=out_std, rngs=rngs)

    def __call__(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x, sizes)) * self.up(x, sizes), sizes)


class Dispatch(nnx.Module):
    """Picks each row's tokens in the experts' order. A module, so that a layout rule can match it."""

    def __call__(self, x: jax.Array, order: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, order[..., None], axis=1, mode="promise_in_bounds")


class MixtureOfExperts(nnx.Module):
    def __init__(
        self, width: int, hidden: int, experts: int, top_k: int, *, out_std: float, rngs: nnx.Rngs
    ) -> None:
        self.top_k = top_k
        self.router = linear(width, experts, bias=False, rngs=rngs)
        self.dispatch = Dispatch()
        self.experts = Experts(width, hidden, experts, out_std=out_std, rngs=rngs)

    def __call__(self, x: jax.Array, segments: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The mixture's output, and for each token the balancing loss of its document."""
        batch, length, width = x.shape
        # In bfloat16, close scores would tie and always favour the first expert.
        scores = jax.nn.softmax(self.router(x.astype(jnp.promote_types(x.dtype, jnp.float32))))
        experts = scores.shape[-1]
        gates, choices = jax.lax.top_k(scores, self.top_k)
        gates = gates / gates.sum(axis=-1, keepdims=True)
        chosen = jax.nn.one_hot(choices, experts, dtype=jnp.int32).sum(axis=2)

        # Each row is sorted by itself: one sort of the whole batch would bring every token to every device.
        order = jnp.argsort(choices.reshape(batch, -1), axis=1)
        results = self.experts(self.dispatch(x, order // self.top_k), chosen.sum(axis=1))
        results = jnp.take_along_axis(
            results, jnp.argsort(order, axis=1)[..., None], 1, mode="promise_in_bounds"
        )
        mixed = (results.reshape(batch, length, self.top_k, width) * gates[..., None].astype(x.dtype)).sum(
            axis=2
        )

        # The Switch Transformer's loss, 1 when the load is even. Taken over a document rather than over the
        # batch, it does not change with packing or with micro-batches.
        load = document_mean(chosen.astype(scores.dtype) / self.top_k, segments)
        return mixed, experts * (load * document_mean(scores, segments)).sum(axis=-1)
