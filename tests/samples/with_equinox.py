"""Dropout, batch statistics, tied weights, a scan, a long list and non-array fields, in Equinox."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp


class Layer(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    drop: eqx.nn.Dropout

    def __init__(self, width, dropout, key):
        up, down = jax.random.split(key)
        self.up = eqx.nn.Linear(width, 4 * width, use_bias=False, key=up)
        self.down = eqx.nn.Linear(4 * width, width, use_bias=False, key=down)
        self.drop = eqx.nn.Dropout(dropout)

    def __call__(self, h, key):
        return h + self.drop(self.down(jnp.tanh(self.up(h))), key=key) / 4


class Gain(eqx.Module):
    scale: jax.Array

    def __call__(self, h):
        return h * self.scale


class Model(eqx.Module):
    ends: eqx.nn.Shared
    norm: eqx.nn.BatchNorm
    gains: list
    stack: Layer
    label: str
    activation: Callable

    def __init__(self, width, layers, dropout, *, key):
        self.label, self.activation = "sample", jax.nn.gelu
        first, stack = jax.random.split(key)
        ends = {name: eqx.nn.Linear(width, width, use_bias=False, key=first) for name in ("first", "last")}
        self.ends = eqx.nn.Shared(ends, lambda ends: ends["last"].weight, lambda ends: ends["first"].weight)
        self.norm = eqx.nn.BatchNorm(width, axis_name="batch", momentum=0.5, mode="batch")
        self.gains = [Gain(jnp.full(width, 1 + number / 100)) for number in range(12)]
        self.stack = eqx.filter_vmap(lambda key: Layer(width, dropout, key))(jax.random.split(stack, layers))

    def __call__(self, h, state, key):
        ends = self.ends()
        h, state = self.norm(ends["first"](h), state)
        h = self.activation(h)
        for gain in self.gains:
            h = gain(h)
        arrays, static = eqx.partition(self.stack, eqx.is_array)
        keys = jax.random.split(key, len(self.stack.up.weight))
        h, _ = jax.lax.scan(lambda h, x: (eqx.combine(x[0], static)(h, x[1]), None), h, (arrays, keys))
        return ends["last"](h), state


def loss(model, batch, *, keys, train, state):
    x = batch["x"].reshape(-1, batch["x"].shape[-1])
    mapped = jax.vmap(model, in_axes=(0, None, 0), out_axes=(0, None), axis_name="batch")
    found, state = mapped(x, state, jax.random.split(keys["dropout"], len(x)))
    return jnp.mean((found - batch["y"].reshape(x.shape)) ** 2), {"state": state}


class Restacking(eqx.Module):
    """Has rotary tables that Equinox caches for the process, and stacks its layers as it runs."""

    rotary: eqx.nn.RotaryPositionalEmbedding
    layers: list

    def __init__(self, key):
        self.rotary = eqx.nn.RotaryPositionalEmbedding(32)
        self.layers = [eqx.nn.Linear(32, 32, key=own) for own in jax.random.split(key)]

    def __call__(self, x):
        stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *self.layers)
        h = jax.vmap(eqx.filter_jit(self.rotary))(x)
        return jax.lax.scan(lambda h, layer: (jax.vmap(jax.vmap(layer))(h), None), h, stack)[0]


class StockBlock(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.attention = eqx.nn.MultiheadAttention(4, 32, key=first)
        self.mlp = eqx.nn.MLP(32, 32, 128, 1, key=second)

    def __call__(self, h):
        h = h + self.attention(h, h, h)
        return h + jax.vmap(self.mlp)(h)


class Stock(eqx.Module):
    """Equinox's own layers, written for one example."""

    embed: eqx.nn.Embedding
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, key):
        first, last, *keys = jax.random.split(key, 4)
        self.embed, self.head = eqx.nn.Embedding(64, 32, key=first), eqx.nn.Linear(32, 64, key=last)
        self.blocks = list(map(StockBlock, keys))

    def __call__(self, tokens):
        h = jax.vmap(self.embed)(tokens)
        for block in self.blocks:
            h = block(h)
        return jax.vmap(self.head)(h)
