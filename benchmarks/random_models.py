"""Random models under random layouts, against one device: python -m benchmarks.random_models [CASES]

The models have loops, carries and arithmetic on weights. A case counts as wrong if its loss or any gradient
is off by over 1e-4 of the largest. `--unguarded` leaves the layout to the compiler, for comparison.
"""

import argparse
import functools
import random
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxlayout.config.compose import load_config
from jaxlayout.config.schema import LayoutConfig, MeshConfig, Rule
from jaxlayout.layout.mesh import build_mesh
from jaxlayout.step.blueprint import Blueprint
from jaxlayout.step.placement import arrange
from jaxlayout.step.program import Program
from jaxlayout.step.rewrite import Rewrite
from jaxlayout.step.tuning import Tuning

TOLERANCE = 1e-4
LAYOUTS_A_MODEL = 8
_HERE = "benchmarks.random_models"


@jax.custom_vjp
def own_rule(h, w):
    return h @ w


own_rule.defvjp(lambda h, w: (h @ w, (h, w)), lambda kept, g: (g @ kept[1].T, kept[0].T @ g))


def thrice(h, w):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=3)[0]


def carried(h, w):
    return lax.fori_loop(0, 3, lambda _, c: (jnp.tanh(c[0] @ c[1]), 0.9 * c[1]), (h, w))[0]


def settled(h, stack):
    """A while loop has no gradient, so it only finds a point to start from."""
    fixed, start = lax.stop_gradient((stack, h))
    found = lax.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, jnp.tanh(c[1] @ fixed[c[0]])), (0, start))
    return h + found[1] @ stack[0]


def heads(h, a, b):
    q, k = ((h @ w).reshape(len(h), 2, -1) for w in (a, b))
    return jnp.einsum("bij,bjd->bid", jax.nn.softmax(jnp.einsum("bid,bjd->bij", q, k)), k).reshape(h.shape)


def convolved(h, stack):
    rows = jnp.stack([h, h**2, -h, h], axis=1)
    return lax.conv_general_dilated(rows, stack, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")).mean(
        1
    )


# Each has the ranks of its weights, and what it computes from them.
LAYERS = {
    "plain": ([2, 1], lambda h, w, b: h @ w + b),
    "transposed": ([2], lambda h, w: h @ w.T),
    "normalised": ([2], lambda h, w: thrice(h, w / jnp.linalg.norm(w, axis=0))),
    "carried": ([2], carried),
    "shifted": ([2, 2, 1], lambda h, w, delta, scale: h @ ((w + delta) * scale)),
    "low rank": ([2, 2, 2], lambda h, w, a, b: thrice(h, w + a[:, :4] @ b[:4])),
    "reshaped": ([2], lambda h, w: h @ jnp.tanh(w.reshape(-1, 4)).reshape(w.shape)),
    "joined": ([2, 2], lambda h, a, b: jnp.multiply(*jnp.split(h @ jnp.concatenate([a, b], 1), 2, 1))),
    "scanned": ([3], lambda h, stack: lax.scan(lambda h, w: (jnp.tanh(h @ (2 * w)), None), h, stack)[0]),
    "indexed": ([3], lambda h, stack: lax.fori_loop(0, 4, lambda i, h: h + jnp.tanh(h @ stack[i]), h)),
    "settled": ([3], settled),
    "chosen": ([2, 2], lambda h, a, b: lax.cond(h[0, 0] > 0, lambda: h @ a, lambda: thrice(h, a * b))),
    "checkpointed": ([2], jax.checkpoint(lambda h, w: jnp.sin(h @ jnp.sin(w)))),
    "own rule": ([2], own_rule),
    "mixed examples": ([2], lambda h, w: (h @ w @ h.T) @ h / len(h)),
    "heads": ([2, 2], heads),
    "convolved": ([3], convolved),
    "factored": ([2], lambda h, w: thrice(h, jnp.linalg.cholesky(w @ w.T + jnp.eye(len(w))))),
}


class Model(nnx.Module):
    def __init__(self, layers, width, *, rngs):
        shapes = {1: (width,), 2: (width, width), 3: (4, width, width)}
        ranks = [rank for layer in layers for rank in LAYERS[layer][0]]
        self.layers = tuple(layers)
        self.weights = nnx.List([nnx.Param(rngs.params.normal(shapes[rank])) for rank in ranks])

    def __call__(self, h):
        return apply(self.layers, [weight[...] for weight in self.weights], h)


def apply(layers, weights, h):
    remaining = iter(weights)
    for ranks, layer in map(LAYERS.get, layers):
        h = jnp.tanh(layer(h, *(next(remaining) for _ in ranks)))
    return jnp.mean((h - 0.5) ** 2)


def loss(model, batch, *, keys, train):
    return model(batch["x"])


def data(split, width):
    return [{"x": np.zeros(width, np.float32)}] * 64


@functools.lru_cache(1)
def subject(layers, width, rows):
    """The model, values for it, and one device's loss and gradients by plain JAX."""
    nodes = {
        "model": f"_target_:{_HERE}.Model,layers:{list(layers)},width:{width}",
        "loss": f"_target_:{_HERE}.loss",
        "data": f"_target_:{_HERE}.data,width:{width}",
        "optimizer": "_target_:optax.sgd,learning_rate:1.0",
    }
    config = load_config(
        overrides=[f"train.batch_size={rows}", *(f"++{k}={{{v}}}" for k, v in nodes.items())]
    )
    blueprint, rng = Blueprint.of(config), np.random.default_rng(0)
    paths = [f"params/weights/{place}" for place in range(len(blueprint.state.trained))]
    weights = [rng.normal(0, width**-0.5, blueprint.task.arrays[path].shape).astype("f4") for path in paths]
    x = rng.normal(size=(rows, width)).astype("f4")
    value, grads = jax.jit(jax.value_and_grad(functools.partial(apply, layers)))(weights, x)
    return config, blueprint, dict(zip(paths, weights, strict=True)), x, value, grads


def error(layers, width, rows, axes, specs, tuning=None):
    """`specs(shape)` gives a weight's."""
    config, blueprint, weights, x, value, grads = subject(tuple(layers), width, rows)
    rules = {p: Rule((p.removeprefix("params/"),), specs(array.shape)) for p, array in weights.items()}
    mesh = build_mesh(MeshConfig(dict.fromkeys(config.mesh.axes, 1) | axes), jax.devices("cpu")[:8])
    arrangement = arrange(blueprint, dict(mesh.shape), LayoutConfig(params=rules), config.train)
    program = Program(arrangement, mesh, tuning)
    state = jax.device_put(dict.fromkeys(program.shardings, jax.random.key(0)) | weights, program.shardings)
    batch = jax.device_put({"x": x}, program.abstract_batch()["x"].sharding)
    found, found_value = jax.device_get(program.compile_gradient()(state, program.counter(0), batch))
    worst = max(np.abs(found[path] - grad).max() for path, grad in zip(weights, grads, strict=True))
    return max(worst / max(np.abs(grad).max() for grad in grads), abs(found_value / value - 1))


def random_case(number):
    """The arguments of `error`. Neighbouring cases share a model."""
    chooser = random.Random(number // LAYOUTS_A_MODEL)
    layers = chooser.choices(list(LAYERS), k=chooser.randint(1, 3))
    width, rows = chooser.choice([8, 8, 16, 32]), chooser.choice([8, 16, 16, 64])
    chooser = random.Random(f"layout {number}")
    cube = {"data": 2, "fsdp": 2, "tensor": 2}
    others = [{"fsdp": 4, "tensor": 2}, {"fsdp": 2, "tensor": 4}, {"data": 2, "fsdp": 4}, {"fsdp": 8}]
    axes = chooser.choice([cube] * 4 + others)

    def specs(shape):
        spec, left = [()] * len(shape), list(shape)
        for axis in chooser.sample(list(axes), len(axes)):
            dim = chooser.randrange(len(shape))
            if chooser.random() < (0.3 if axis == "data" else 0.85) and left[dim] % axes[axis] == 0:
                spec[dim], left[dim] = (*spec[dim], axis), left[dim] // axes[axis]
        return tuple(spec)

    return layers, width, rows, axes, specs, chooser.choice([None, Tuning()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", type=int, default=1000)
    parser.add_argument("--unguarded", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    if options.unguarded:
        mock.patch("jaxlayout.step.program.needs_guard", lambda _: False).start()
        mock.patch("jaxlayout.step.tuning.sum_once", lambda ops, _: ops).start()
        mock.patch.object(Rewrite, "__call__", lambda _, function, *arguments: function(*arguments)).start()
    errors = []
    for number in range(options.cases):
        case = random_case(number)
        errors.append(error(*case))
        if not errors[-1] <= TOLERANCE:
            print(f"case {number}: off by {errors[-1]:.1e}: {case[:4]}", flush=True)
        if number % 100 == 99:
            print(f"{number + 1} done", file=sys.stderr)
            jax.clear_caches()
    wrong = sum(not found <= TOLERANCE for found in errors)
    print(f"jax {jax.__version__}: {wrong} of {len(errors)} wrong; largest error {np.max(errors):.1e}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
