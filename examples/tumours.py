"""A pure function over a dict, stopped early by its AUC. Run: jaxlayout train +recipe=tumours.yaml

The data is the Wisconsin breast cancer set, collected by W. Wolberg, O. Mangasarian and N. Street.
"""

import itertools

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score


def init(width, *, key):
    shapes = itertools.pairwise([30, width, width, 1])
    return {
        f"layer_{n}": {"w": jax.random.normal(k, shape) / shape[0] ** 0.5, "b": jnp.zeros(shape[1])}
        for n, (shape, k) in enumerate(zip(shapes, jax.random.split(key, 3), strict=True))
    }


def logits(params, h):
    for n in range(3):
        with jax.named_scope(f"layer_{n}"):  # A module, for rules to match.
            h = (jax.nn.gelu(h) if n else h) @ params[f"layer_{n}"]["w"] + params[f"layer_{n}"]["b"]
    return h[:, 0]


def loss(params, batch, *, keys, train):
    return optax.sigmoid_binary_cross_entropy(logits(params, batch["x"]), batch["benign"]).mean()


def scores(params, batch):
    return batch["benign"], logits(params, batch["x"])


def ranking(params, *, step, keys, folder, predict):
    return {"auc": roc_auc_score(*predict(scores))}


def data(split):
    features, labels = load_breast_cancer(return_X_y=True)
    features = (features - features[:400].mean(0)) / features[:400].std(0)
    items = [{"x": x, "benign": y} for x, y in zip(features, labels, strict=True)]
    return items[:400] if split == "train" else items[400:]
