"""Dropout, batch statistics, tied weights, a scan, a long list and non-array fields, in Linen."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn


class Layer(nn.Module):
    width: int
    dropout: float

    @nn.compact
    def __call__(self, h, train):
        hidden = jnp.tanh(nn.Dense(4 * self.width, use_bias=False, name="up")(h))
        self.sow("notes", "peak", hidden.max())
        change = nn.Dense(self.width, use_bias=False, name="down")(hidden)
        return h + nn.Dropout(self.dropout, deterministic=not train)(change) / 4, None


class Gain(nn.Module):
    number: int

    @nn.compact
    def __call__(self, h):
        return h * self.param("scale", lambda _: jnp.full(h.shape[-1], 1 + self.number / 100))


class Model(nn.Module):
    width: int
    layers: int
    dropout: float
    label: str = "sample"
    activation: Callable = nn.gelu

    def setup(self):
        self.first = nn.Dense(self.width, use_bias=False)
        self.norm = nn.BatchNorm(momentum=0.5)
        self.gains = [Gain(number) for number in range(12)]
        self.stack = nn.scan(
            Layer,
            variable_axes={"params": 0, "notes": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=self.layers,
        )(self.width, self.dropout)
        self.last = self.first

    def __call__(self, h, train):
        h = self.activation(self.norm(self.first(h), use_running_average=not train))
        for gain in self.gains:
            h = gain(h)
        return self.last(self.stack(h, train)[0])


class Annotated(nn.Module):
    width: int
    layers: int
    dropout: float
    logical: bool = True

    @nn.compact
    def __call__(self, h, train):
        box = nn.with_logical_partitioning if self.logical else nn.with_partitioning
        init = box(nn.initializers.lecun_normal(), ("embed", "hidden"))
        h = nn.Dense(self.width, kernel_init=init, name="dense")(h)
        return nn.with_logical_constraint(h, ("batch", None, "hidden"))


class Constrained(Annotated):
    @nn.compact
    def __call__(self, h, train):
        return jax.lax.with_sharding_constraint(nn.Dense(self.width)(h), jax.P("data"))


def loss(model, batch, *, keys, train):
    return jnp.mean((model(batch["x"], train) - batch["y"]) ** 2)
