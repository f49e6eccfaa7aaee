"""Dropout, batch statistics, tied weights, a scan, a long list and non-array fields, in NNX."""

import jax
import jax.numpy as jnp
from flax import nnx


class Layer(nnx.Module):
    def __init__(self, width, dropout, rngs):
        self.up = nnx.Linear(width, 4 * width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, h):
        return h + self.drop(self.down(jnp.tanh(self.up(h)))) / 4


class Gain(nnx.Module):
    def __init__(self, width, number):
        self.scale = nnx.Param(jnp.full(width, 1 + number / 100))

    def __call__(self, h):
        return h * self.scale[...]


class Model(nnx.Module):
    def __init__(self, width, layers, dropout, *, rngs):
        self.label, self.activation = "sample", jax.nn.gelu
        self.first = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.gains = nnx.List([Gain(width, number) for number in range(12)])
        make = nnx.split_rngs(splits=layers)(nnx.vmap(lambda rngs: Layer(width, dropout, rngs)))
        self.stack = make(rngs)
        self.last = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.last.kernel = self.first.kernel

    def __call__(self, h):
        h = self.activation(self.norm(self.first(h)))
        for gain in self.gains:
            h = gain(h)
        h = nnx.scan(lambda h, layer: layer(h), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(h, self.stack)
        return self.last(h)


class Annotated(nnx.Module):
    def __init__(self, width, layers, dropout, *, rngs):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("embed", "hidden"))
        self.dense = nnx.Linear(width, width, kernel_init=init, rngs=rngs)

    def __call__(self, h):
        return self.dense(h)


def loss(model, batch, *, keys, train):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)
