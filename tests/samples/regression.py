import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


class Block(nnx.Module):
    def __init__(self, width, dropout, rngs):
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, h):
        return h + self.drop(self.down(jnp.tanh(self.up(h))))


class Model(nnx.Module):
    def __init__(self, width=32, layers=2, dropout=0.0, *, rngs):
        self.blocks = nnx.List([Block(width, dropout, rngs) for _ in range(layers)])

    def __call__(self, h):
        for block in self.blocks:
            h = block(h)
        return h


def loss(model, batch, *, keys, train):
    errors = ((model(batch["x"]) - batch["y"]) ** 2).mean(-1)
    weight = batch["mask"].sum()
    return (errors * batch["mask"]).sum() / weight, {"weight": weight}


def noisy_loss(model, batch, *, keys, train):
    noise = jax.random.normal(keys["dropout"], batch["x"].shape)
    return loss(model, batch | {"x": batch["x"] + noise}, keys=keys, train=train)


def data(split, width=32, length=4, examples=64, eval_examples=0):
    """Items whose masks cover different numbers of positions, so that parts of a batch differ in weight."""
    rng = np.random.default_rng(split == "train")
    x = rng.normal(size=(examples if split == "train" else eval_examples, length, width)).astype(np.float32)
    masks = (np.arange(length) <= np.arange(len(x))[:, None] % length).astype(np.float32)
    return [
        {"x": row, "y": np.sin(row[:, ::-1]), "mask": mask} for row, mask in zip(x, masks, strict=True)
    ] or None
