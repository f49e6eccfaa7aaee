"""A regression in Equinox. Run: jaxlayout train +recipe=equinox_waves.yaml"""

import equinox as eqx
import jax
import numpy as np


def model(width, *, key):
    return eqx.nn.MLP(in_size=2, out_size=1, width_size=width, depth=3, key=key)


def loss(model, batch, *, keys, train):
    return ((jax.vmap(model)(batch["point"]) - batch["height"]) ** 2).mean()


def waves(split):
    points = np.random.default_rng(split == "train").uniform(-2, 2, (4096 if split == "train" else 256, 2))
    return [{"point": point, "height": np.sin(2 * point).prod(keepdims=True)} for point in points]
