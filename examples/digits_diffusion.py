"""A diffusion model of scikit-learn's digits. Run: jaxlayout train +recipe=digits_diffusion.yaml

The images are the UCI handwritten digits, collected by E. Alpaydin and C. Kaynak.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from sklearn.datasets import load_digits


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, h):
        return h + self.down(nnx.silu(self.up(self.norm(h))))


class Denoiser(nnx.Module):
    """Guesses the clean image from a noisy one, its time from 0 (clean) to 1 (noise), and its digit."""

    def __init__(self, width, layers, *, rngs):
        self.first = nnx.Linear(64 + 8, width, rngs=rngs)
        self.digit = nnx.Embed(10, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.last = nnx.Linear(width, 64, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, noisy, time, digit):
        clock = jnp.cos(time * jnp.pi * jnp.arange(1, 9))
        h = self.first(jnp.concatenate([noisy, clock], -1)) + self.digit(digit)
        for block in self.blocks:
            h = block(h)
        return self.last(h)


def noised(clean, time, key):
    angle = time * jnp.pi / 2
    return jnp.cos(angle) * clean + jnp.sin(angle) * jax.random.normal(key, clean.shape)


def loss(model, batch, *, keys, train):
    clean, (for_time, for_noise) = batch["image"], jax.random.split(keys["noise"])
    time = jax.random.uniform(for_time, (len(clean), 1))
    return ((model(noised(clean, time, for_noise), time, batch["digit"]) - clean) ** 2).mean()


@nnx.jit(static_argnames=["count", "steps"])
def sample(model, key, count, steps=20):
    """Images from 0 to 1, of each digit in turn."""

    def refine(step, clean):
        time = jnp.full((count, 1), 1 - step / steps)
        noisy = noised(clean, time, jax.random.fold_in(key, step))
        return model(noisy, time, jnp.arange(count) % 10).clip(-1, 1)

    return (jax.lax.fori_loop(0, steps, refine, jnp.zeros((count, 64))).reshape(count, 8, 8, 1) + 1) / 2


def pictures(model, *, step, keys, folder, count):
    images = sample(model, keys["noise"], count)
    return {"digits": images, "ink": images.mean()}


def digits(split):
    images, labels = load_digits(return_X_y=True)
    items = [{"image": x / 8 - 1, "digit": y} for x, y in zip(images, labels, strict=True)]
    return items[:1536] if split == "train" else items[1536:]
