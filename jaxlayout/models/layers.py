"""The parts that GPT and Llama share."""

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

INIT_STD = 0.02


class LanguageModel(nnx.Module):
    @property
    def architecture(self) -> dict[str, Any]:
        """What a checkpoint records, so that it can be exported without building the model."""
        return json.loads(self._architecture)

    @architecture.setter
    def architecture(self, value: dict[str, Any]) -> None:
        # As text, because NNX hashes what is not an array.
        self._architecture = json.dumps(value, default=lambda number: number.item())


class DeferredLogits(NamedTuple):
    """A model's output short of its last product, `hidden @ table.T`, which a loss can take in pieces."""

    hidden: jax.Array
    """(batch, length, width)"""
    table: jax.Array
    """(vocabulary, width)"""
    balance: jax.Array | None
    """(batch, length): the experts' balancing loss for each token's document."""

    def logits(self) -> jax.Array:
        return _unfused_gradient(jnp.einsum("btd,vd->btv", self.hidden, self.table))


@jax.custom_jvp
def _unfused_gradient(x: jax.Array) -> jax.Array:
    """The identity, for a product's result.

    XLA's CPU backend transposes that result's gradient, and fuses the work that made it into the strided
    loop. Keeping the two apart saves about a quarter of a small model's step.
    """
    return x


@_unfused_gradient.defjvp
def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return *primals, _barrier_on_cpu(*tangents)


@jax.jit
def _barrier_on_cpu(x: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


class Linear(nnx.Linear):
    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return _unfused_gradient(super().__call__(inputs, *args, **kwargs))


def linear(inputs: int, outputs: int, *, bias: bool, std: float = INIT_STD, rngs: nnx.Rngs) -> nnx.Linear:
    return Linear(inputs, outputs, use_bias=bias, kernel_init=nnx.initializers.normal(std), rngs=rngs)


def residual_std(layers: int, std: float = INIT_STD) -> float:
    """GPT-2's scale for the weights that write to the residual stream, which two branches a layer add to."""
    return std / (2 * layers) ** 0.5


class Embed(nnx.Module):
    def __init__(self, rows: int, width: int, *, std: float = INIT_STD, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(nnx.initializers.normal(std)(rngs.params(), (rows, width), jnp.float32))

    def __call__(self, ids: jax.Array) -> jax.Array:
        table = self.embedding[...]
        # A frequent token's gradient is a sum of thousands of terms, which bfloat16 would stop adding to.
        wide = table.astype(jnp.promote_types(table.dtype, jnp.float32))
        return jnp.take(wide, ids, axis=0).astype(table.dtype)


def output_table(embed: Embed, head: nnx.Linear | None) -> jax.Array:
    return embed.embedding[...] if head is None else head.kernel[...].T
