"""Your own loop, on a mesh from the command line. Run it twice to see it resume:

python own_loop.py run_dir=outputs/own mesh.simulate=4 mesh=fsdp
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlayout


def make_params(key):
    up, down = jax.random.split(key)
    return {"up": jax.random.normal(up, (32, 256)) / 6, "down": jax.random.normal(down, (256, 32)) / 16}


def loss(params, batch, key):
    noisy = batch["x"] + 0.1 * jax.random.normal(key, batch["x"].shape)
    return jnp.mean((jnp.tanh(noisy @ params["up"]) @ params["down"] - batch["x"]) ** 2)


def train_step(state, batch, keys):
    value, grads = jax.value_and_grad(setup.gathering(loss))(state["params"], batch, keys["dropout"])
    updates, moments = optimizer.update(grads, state["optimizer"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, value


setup = jaxlayout.Setup(overrides=sys.argv[1:])
optimizer = optax.adamw(3e-3)
state, start = setup.restore(setup.init(make_params, optimizer))
train_step = jax.jit(train_step, out_shardings=(setup.shardings, None), donate_argnums=0)

for step in range(start, start + 10):
    batch = setup.shard({"x": np.random.default_rng(step).normal(size=(64, 32)).astype(np.float32)})
    state, value = train_step(state, batch, setup.keys(step))
    print(f"step {step + 1} loss {value:.7f}")
setup.save(state, step + 1, wait=True)
