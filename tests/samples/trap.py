import jax.numpy as jnp
from flax import nnx


class Model(nnx.Module):
    def __init__(self, width, layers, dropout, *, rngs):
        self.ups = nnx.List([nnx.Param(rngs.params.normal((width, 4 * width)) / 8) for _ in range(layers)])
        self.downs = nnx.List([nnx.Param(rngs.params.normal((4 * width, width)) / 16) for _ in range(layers)])

    def __call__(self, h):
        for up, down in zip(self.ups, self.downs, strict=True):
            h = h + jnp.tanh(h @ up[...]) @ down[...]
        return h


def loss(model, batch, *, keys, train):
    return jnp.mean(model(batch["x"]) ** 2)
