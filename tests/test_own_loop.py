"""`Setup` under rules on modules, against plain JAX on one device."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayout
from jaxlayout.layout.paths import flatten
from tests.runs import CUBE, assert_close

X = np.random.default_rng(0).normal(size=(16, 8)).astype("f4")
RULES = [
    "+layout.params.both={match:**/kernel,spec:[fsdp,tensor]}",
    "+layout.remat.blocks={match:blocks_*}",
    "+layout.activations.out={match:blocks_*,spec:[[data,fsdp],tensor]}",
]


class Model(nn.Module):
    @nn.compact
    def __call__(self, h):
        for number in range(2):
            h = jnp.tanh(nn.Dense(8, name=f"blocks_{number}")(h))
        return h


def linen_loss(params, batch):
    return jnp.mean(Model().apply({"params": params}, batch["x"]) ** 2)


def plain_loss(params, batch):
    h = batch["x"]
    for name, layer in params.items():
        with jax.named_scope(name):
            w = layer["kernel"] / jnp.linalg.norm(layer["kernel"], axis=0)
            h = jax.lax.scan(lambda h, _, w=w: (jnp.tanh(h @ w), None), h, length=3)[0] + layer["bias"]
    return jnp.mean(h**2)


def prepared(*overrides):
    setup = jaxlayout.Setup(overrides=[*CUBE, *overrides])
    params = setup.init(lambda key: Model().init(key, X)["params"], optax.sgd(1))["params"]
    return setup, params, setup.shard({"x": X})


@pytest.mark.core
@pytest.mark.parametrize("loss", [linen_loss, plain_loss])
def test_rules_reach_named_scopes_and_the_gradient_is_one_devices(loss):
    setup, params, batch = prepared(*RULES)
    forward = str(jax.make_jaxpr(setup.gathering(loss))(params, batch))
    assert forward.count("prevent_cse=True") == 2 and "P(('data', 'fsdp'), 'tensor')" in forward
    wanted = jax.jit(jax.grad(loss))(jax.device_get(params), {"x": X})
    assert_close(flatten(jax.jit(jax.grad(setup.gathering(loss)))(params, batch)), flatten(wanted))


def test_a_rule_that_matches_no_scope_is_explained():
    setup, params, batch = prepared("+layout.remat.blocks={match:block_*}")
    with pytest.raises(jaxlayout.UserError, match=r"(?s)matches nothing.*blocks_0.*named_scope"):
        jax.eval_shape(setup.gathering(linen_loss), params, batch)
