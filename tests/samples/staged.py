"""Ways to call repeated blocks, that a pipeline has to follow or to refuse."""

import jax
import jax.numpy as jnp
from flax import nnx


class Block(nnx.Module):
    def __init__(self, width, dropout, rngs):
        self.up, self.down = nnx.Linear(width, 2 * width, rngs=rngs), nnx.Linear(2 * width, width, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, h, side=0.0):
        # Not finite for an empty packet, and for a slot with no weights.
        h = h / jnp.linalg.norm(h, axis=-1, keepdims=True) * jnp.linalg.norm(self.up.kernel[...], axis=1)
        hidden = jnp.tanh(self.up(h + side))
        return self.drop(self.down(hidden)), jnp.mean(hidden**2)


class Model(nnx.Module):
    def __init__(self, width, layers, dropout, style, *, rngs):
        self.style, self.encoder = style, nnx.Linear(width, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, dropout, rngs) for _ in range(layers)])
        if style == "statistics":
            for block in self.blocks:
                block.drop = nnx.BatchNorm(width, rngs=rngs)
        if style == "tied":
            self.blocks[-1].down = self.blocks[0].down
        self.norm = nnx.BatchNorm(width, rngs=rngs)

    def __call__(self, x):
        h, side, penalty, earlier = x, jnp.sin(self.encoder(x)), 0.0, []
        for number, block in enumerate(self.blocks):
            earlier.append(h)
            if self.style == "skip" and number == 2:
                side = earlier[1]
            update, own = block(x if self.style == "parallel" else h, side * (number + 1))
            h, penalty = (
                0.5 * h + (jax.nn.relu(update) if self.style == "unlike" and number == 1 else update),
                penalty + own,
            )
        return self.norm(h) @ self.encoder.kernel[...].T + penalty
