"""The task of tumours.py in Haiku. Run: jaxlayout train +recipe=tumours_haiku.yaml"""

import haiku as hk
import jax.numpy as jnp
import optax
from sklearn.metrics import roc_auc_score


@hk.transform
def net(x, train):
    mlp = hk.nets.MLP([64, 64, 1])
    return (mlp(x, dropout_rate=0.1, rng=hk.next_rng_key()) if train else mlp(x))[:, 0]


def init(*, key):
    return net.init(key, jnp.zeros((1, 30)), train=False)


def loss(params, batch, *, keys, train):
    logits = net.apply(params, keys["dropout"], batch["x"], train)
    return optax.sigmoid_binary_cross_entropy(logits, batch["benign"]).mean()


def scores(params, batch):
    return batch["benign"], net.apply(params, None, batch["x"], train=False)


def ranking(params, *, step, keys, folder, predict):
    return {"auc": roc_auc_score(*predict(scores))}
