"""Small models, each with one habit that is common in eager code."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

WIDTH = 32


class Masked(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.mask = jnp.arange(WIDTH) % 2

    def __call__(self, h):
        return self.dense(h) * self.mask


class BareArrays(nnx.Module):
    def __init__(self, rngs):
        self.features = rngs.params.normal((WIDTH, WIDTH))
        self.stack = nnx.split_rngs(splits=2)(nnx.vmap(Masked))(rngs)

    def __call__(self, h):
        layers = nnx.scan(lambda h, layer: layer(h), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return layers(jnp.sin(h @ self.features), self.stack)


class Plain(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.after = lambda h: h

    def __call__(self, h):
        return self.after(self.dense(h))


def reads_values(rngs):
    model, rate = Plain(rngs), float(jnp.linspace(0, 1, 3)[1])
    model.after = lambda h: h * rate
    return model


def closes_over_a_table(rngs):
    model, table = Plain(rngs), jnp.full(WIDTH, 0.5)
    model.after = lambda h: h * table
    return model


def closes_over_noise(rngs):
    model, noise = Plain(rngs), rngs.params.normal((WIDTH,))
    model.after = lambda h: h * noise
    return model


class JitInRemat(Plain):
    def __call__(self, h):
        halved = jax.jit(lambda h, kernel: h @ kernel * np.full(WIDTH, 0.5, np.float32))
        return nnx.remat(lambda dense, h: halved(h, dense.kernel[...]) + dense.bias[...] / 2)(self.dense, h)


class Counting(Plain):
    def __init__(self, rngs, of_input=False):
        super().__init__(rngs)
        self.calls, self.of_input = nnx.Variable(0.0), of_input

    def __call__(self, h):
        self.calls[...] += h.mean() if self.of_input else 1
        return self.dense(h)


class Complex(nnx.Module):
    def __init__(self):
        self.z = nnx.Param(jnp.asarray(3 + 4j))


def distance_from_zero(model, batch, *, keys, train):
    return jnp.abs(model.z[...]) ** 2


class WithTable(nn.Module):
    table: jax.Array

    @nn.compact
    def __call__(self, h):
        return nn.Dense(WIDTH, name="dense")(h) * self.table


def linen_with_a_table():
    return WithTable(jnp.full(WIDTH, 0.5))


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, h):
        self.sow("losses", "extra", jnp.ones(()), init_fn=lambda: 0.0, reduce_fn=jnp.add)
        pair = self.variable("memory", "pair", lambda: (jnp.zeros(()), jnp.zeros(())))
        pair.value = (pair.value[0] + 1, pair.value[1])
        return nn.WeightNorm(nn.Dense(WIDTH, name="dense"))(h)


def loss_with_what_is_sown(model, batch, *, keys, train):
    value, variables = loss(model, batch, keys=keys, train=train), model.variables
    return value, {"extra": variables["losses"]["extra"], "calls": variables["memory"]["pair"][0]}


@nn.jit
class Jitted(nn.Module):
    def setup(self):
        self.layers = [nn.Dense(WIDTH)]

    def __call__(self, h):
        return self.layers[0](h)


def loss(model, batch, *, keys, train):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)
