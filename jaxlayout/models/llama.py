"""Llama, dense or with a mixture of experts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxlayout.models import arguments, rotary
from jaxlayout.models.attention import Attention, require_kernel
from jaxlayout.models.documents import token_positions
from jaxlayout.models.experts import MixtureOfExperts
from jaxlayout.models.layers import DeferredLogits, Embed, LanguageModel, linear, output_table, residual_std

BlockOutput = tuple[jax.Array, jax.Array | None]
"""The residual stream, and the balancing loss of each token's document if there are experts."""


class SwiGLU(nnx.Module):
    def __init__(self, width: int, hidden: int, *, out_std: float, rngs: nnx.Rngs) -> None:
        self.gate = linear(width, hidden, bias=False, rngs=rngs)
        self.up = linear(width, hidden, bias=False, rngs=rngs)
        self.down = linear(hidden, width, bias=False, std=out_std, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class Block(nnx.Module):
    def __init__(self, shape: dict[str, Any], kernel: str, *, rngs: nnx.Rngs) -> None:
        width, hidden, out_std = shape["width"], shape["mlp_width"], residual_std(shape["layers"])
        heads = shape["heads"], shape["kv_heads"], shape["head_dim"]
        self.attn_norm = nnx.RMSNorm(width, epsilon=shape["norm_eps"], rngs=rngs)
        self.attn = Attention(width, *heads, bias=False, out_std=out_std, kernel=kernel, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, epsilon=shape["norm_eps"], rngs=rngs)
        self.mlp = (
            MixtureOfExperts(width, hidden, shape["experts"], shape["top_k"], out_std=out_std, rngs=rngs)
            if shape["experts"]
            else SwiGLU(width, hidden, out_std=out_std, rngs=rngs)
        )

    def __call__(self, x: jax.Array, segments: jax.Array | None, rotation: rotary.Rotation) -> BlockOutput:
        x = x + self.attn(self.attn_norm(x), segments, rotation)
        if isinstance(self.mlp, SwiGLU):
            return x + self.mlp(self.mlp_norm(x)), None
        update, balance = self.mlp(self.mlp_norm(x), segments)
        return x + update, balance


class ScannedBlocks(nnx.Module):
    """Every block as one, `layer`, whose arrays have a leading dimension over the layers."""

    def __init__(self, shape: dict[str, Any], kernel: str, *, rngs: nnx.Rngs) -> None:
        keys = jax.random.split(rngs.params(), shape["layers"])
        self.layer = nnx.vmap(lambda key: Block(shape, kernel, rngs=nnx.Rngs(params=key)))(keys)

    def __call__(self, x: jax.Array, segments: jax.Array | None, rotation: rotary.Rotation) -> BlockOutput:
        graph, stacked = nnx.split(self.layer)
        x, balances = jax.lax.scan(
            lambda x, state: nnx.merge(graph, state)(x, segments, rotation), x, stacked
        )
        return x, None if balances is None else balances.mean(axis=0)


class Llama(LanguageModel):
    """RMSNorm, rotary positions, grouped-query attention, SwiGLU. docs/models.md describes the arguments."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        heads: int,
        kv_heads: int,
        mlp_width: int,
        *,
        scan: bool = False,
        experts: int = 0,
        top_k: int = 2,
        tie: bool = False,
        context: int | None = None,
        head_dim: int | None = None,
        rope_theta: float = 10000.0,
        rope_scaling: Mapping[str, float] | None = None,
        norm_eps: float = 1e-5,
        attention: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        shape: dict[str, Any] = {"vocab_size": vocab_size, "width": width, "layers": layers, "heads": heads}
        shape |= {"kv_heads": kv_heads, "mlp_width": mlp_width, "top_k": top_k}
        arguments.require_counts("Llama", 1, **shape)
        arguments.require_counts("Llama", 0, experts=experts)
        arguments.require_flags("Llama", scan=scan, tie=tie)
        arguments.require_positive("Llama", rope_theta=rope_theta, norm_eps=norm_eps)
        arguments.require_divides("Llama", ("kv_heads", kv_heads), ("heads", heads))
        require_kernel("Llama", attention)
        if context is not None:
            arguments.require_counts("Llama", context=context)
        if head_dim is None:
            arguments.require_divides("Llama", ("heads", heads), ("width", width))
            head_dim = width // heads
        arguments.require_counts("Llama", head_dim=head_dim)
        if head_dim % 2:
            raise ValueError(
                f"Llama: rotary positions need an even head size, not {head_dim}. "
                "Change width, heads or head_dim."
            )
        if 0 < experts < top_k:
            raise ValueError(f"Llama: top_k={top_k} is more than experts={experts}. Lower top_k.")
        scaling = rotary.checked_scaling(rope_scaling)

        shape |= {"scan": scan, "experts": experts, "tie": tie, "context": context, "head_dim": head_dim}
        shape |= {"rope_theta": rope_theta, "norm_eps": norm_eps}
        self.architecture = {"family": "llama", **shape, "rope_scaling": scaling}
        self._speeds = rotary.frequencies(head_dim, rope_theta, scaling)
        self.vocab_size = vocab_size
        self.context = context
        self.embed = Embed(vocab_size, width, rngs=rngs)
        self.blocks = (
            ScannedBlocks(shape, attention, rngs=rngs)
            if scan
            else nnx.List([Block(shape, attention, rngs=rngs) for _ in range(layers)])
        )
        self.norm = nnx.RMSNorm(width, epsilon=norm_eps, rngs=rngs)
        self.head = None if tie else linear(width, vocab_size, bias=False, rngs=rngs)

    def __call__(
        self,
        tokens: jax.Array,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
        *,
        defer_logits: bool = False,
    ) -> Any:
        """Logits of shape (batch, length, vocabulary), or with `defer_logits` their `DeferredLogits`."""
        arguments.check_tokens("Llama", tokens, self.context, segments=segments, positions=positions)
        rotation = rotary.rotation_at(token_positions(tokens.shape[1], segments, positions), self._speeds)
        x, balances = self.embed(tokens), []
        for block in [self.blocks] if isinstance(self.blocks, ScannedBlocks) else self.blocks:
            x, balance = block(x, segments, rotation)
            balances += [] if balance is None else [balance]
        balance = jnp.stack(balances).mean(axis=0) if balances else None
        output = DeferredLogits(self.norm(x), output_table(self.embed, self.head), balance)
        return output if defer_logits else output.logits()
