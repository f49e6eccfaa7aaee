"""Models with many like arrays, whose keys are made in each of the usual ways."""

import jax
import jax.numpy as jnp
from flax import linen, nnx

LAYERS = 5


class Counted(nnx.Module):
    def __init__(self, *, rngs, **_):
        self.layers = nnx.List([nnx.Linear(16, 16, rngs=rngs) for _ in range(LAYERS)])


class Named(linen.Module):
    width: int = 0
    layers: int = 0

    @linen.compact
    def __call__(self, x):
        x -= self.param("centre", lambda _: x.max(0))  # It starts from the data.
        for _ in range(LAYERS):
            x = linen.Dense(16, kernel_init=linen.initializers.orthogonal())(linen.Dense(16)(x))
        return x


def assorted(key, **_):
    first, second, third, chain = jax.random.split(key, 4)
    normal = jax.random.normal
    model = {"iterated": [0.02 * normal(own, (16, 16)) for own in jax.random.split(first, LAYERS)]}
    keys = jax.random.split(second, 2 * LAYERS)
    # Some keys serve twice.
    model["pairs"] = [normal(keys[n], (16,)) * normal(keys[2 * n], (16,)) for n in range(LAYERS)]
    model["uniform"] = [jax.random.uniform(keys[3 * n % 10], (16,)) for n in range(LAYERS)]
    raw = jax.random.key_data(third)
    model["deeper"] = [normal(jax.random.fold_in(third, n), (8, 16)) / (n + 1) for n in range(2)]
    model["shifted"] = [jnp.sin(jnp.arange(16.0)) + raw[0] % (n + 2) for n in range(2)]
    for number in range(LAYERS):
        chain, own = jax.random.split(chain)
        draw = normal(own, (16, 32), jnp.bfloat16)
        model[f"tied{number}"] = {"in": draw, "out": draw.T}
    return model | {"fixed": normal(jax.random.key(0))}


def loss(model, batch, *, keys, train):
    return model(batch["x"]).sum() if callable(model) else 0.0
