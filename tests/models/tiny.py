"""Small models and batches for the tests in this folder."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

from jaxlayout.checkpoint.save import Saver
from jaxlayout.config.schema import LayoutConfig
from jaxlayout.layout.paths import flatten, nest
from jaxlayout.layout.record import Leaf
from jaxlayout.layout.resolver import resolve
from jaxlayout.losses import next_token
from jaxlayout.models import GPT, Llama

VOCAB = 37
SCALING = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
GPT_SIZES = {"vocab_size": VOCAB, "context": 16, "width": 16, "layers": 1, "heads": 2}
LLAMA_SIZES = {"vocab_size": VOCAB, "width": 32, "layers": 1, "heads": 4, "kv_heads": 2, "mlp_width": 24}
EVERY_OPTION = {"layers": 2, "gemma": True, "qk_norm": True, "qkv_bias": True, "score_dim": 5}
EVERY_OPTION |= {"window": 4, "full_layers": [1], "window_rope_theta": 20.0}


def torch_and_transformers():
    reason = "compares with transformers: pip install torch transformers"
    torch, transformers = (pytest.importorskip(name, reason=reason) for name in ("torch", "transformers"))
    torch.set_num_threads(1)  # On two, its float32 logits were once 2e-3 from its own in float64.
    return torch, transformers


def build(kind, **options):
    """Weights far larger than at initialisation, so that every part of the model shows in its output."""
    cls, sizes = (GPT, GPT_SIZES) if kind == "gpt" else (Llama, LLAMA_SIZES)
    options = {"moe": {"experts": 4}, "options": EVERY_OPTION}.get(kind, {}) | options
    graph, state = nnx.split(nnx.eval_shape(lambda: cls(**sizes | options, rngs=nnx.Rngs(0))))
    random = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda x: jax.device_put(draw(random, x.shape)), state))


def draw(random, shape):
    return (0.3 * random.normal(size=shape) + (len(shape) == 1)).astype(np.float32)


def tokens(*shape, seed=0, vocab=VOCAB):
    return np.random.default_rng(seed).integers(vocab, size=shape, dtype=np.int32)


def batch_of(rows, length, seed=0):
    ids = tokens(rows, length + 1, seed=seed)
    return {"inputs": ids[:, :-1], "targets": ids[:, 1:]}


def pack(rows, length, seed=0):
    """`rows` lists the lengths of each row's documents. What is left of a row is padding."""
    batch = batch_of(len(rows), length, seed)
    batch["segments"], batch["positions"] = np.zeros((2, len(rows), length), np.int32)
    for row, lengths in enumerate(rows):
        batch["segments"][row, : sum(lengths)] = np.repeat(np.arange(len(lengths)) + 1, lengths)
        batch["positions"][row, : sum(lengths)] = np.concatenate([np.arange(n) for n in lengths])
    weights = np.random.default_rng(seed).choice([0.0, 0.5, 1.0, 1.0], batch["segments"].shape)
    return batch | {"weights": (weights * (batch["segments"] > 0)).astype(np.float32)}


def documents(batch):
    """Each document of a packed batch as a plain batch of its own."""
    for row, segments in enumerate(batch["segments"]):
        for number in range(1, segments.max() + 1):
            yield {
                name: batch[name][row][segments == number][None] for name in ("inputs", "targets", "weights")
            }


def loss_function(model, **options):
    graph, state = nnx.split(model)
    return lambda s, batch: next_token(nnx.merge(graph, s), batch, keys={}, train=True, **options), state


def gradient_function(model, **options):
    """From a batch to its loss and gradients, and its weight."""
    loss, state = loss_function(model, **options)
    compiled = jax.jit(jax.value_and_grad(loss, has_aux=True))

    def run(batch):
        (value, metrics), gradients = jax.device_get(compiled(state, batch))
        return (value, gradients), metrics["weight"]

    return run


def weighted_mean(results):
    values, weights = zip(*results, strict=True)
    return jax.tree.map(lambda *xs: np.average(xs, axis=0, weights=weights), *values)


def assert_close(found, expected, tolerance=1e-5):
    """Relative to the largest entry of each array, or of all of them where an array is all but zero."""
    pairs = list(zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True))
    floor = 1e-2 * max(np.abs(b).max() for _, b in pairs)
    for (path, a), b in pairs:
        bound = tolerance * max(np.abs(b).max(), floor)
        np.testing.assert_allclose(
            a, b, rtol=0, atol=bound, err_msg=jax.tree_util.keystr(path), equal_nan=False
        )


def checkpoint(folder, built, change=lambda arrays: arrays, **run):
    arrays = change(flatten({"params": nnx.to_pure_dict(nnx.state(built))}))
    layout = resolve([Leaf.of(path, array) for path, array in arrays.items()], LayoutConfig(), {"data": 1})
    run = {"model": {"_target_": f"jaxlayout.models.{type(built).__name__}"}, "data": {}} | run
    saver = Saver()
    saver.save(
        folder / "saved", nest(arrays), layout=layout, step=1, run={"architecture": built.architecture} | run
    )
    saver.wait()
    return str(folder / "saved")


def write_llama(path, vocab=32):
    """A Hugging Face model folder, made without transformers."""
    safetensors = pytest.importorskip("safetensors.numpy")
    shapes = {"model.embed_tokens": (vocab, 16), "lm_head": (vocab, 16), "model.norm": (16,)}
    layer = {f"self_attn.{name}_proj": (16, 16) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (16, 16) for name in ("gate", "up", "down")}
    layer |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    path.mkdir()
    tensors = {f"{name}.weight": rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.save_file(tensors, path / "model.safetensors")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    (path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": vocab} | sizes))
