"""cuDNN's path on CPU devices, under any split, against plain attention on one device."""

import contextlib
import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlayout.models import cudnn
from jaxlayout.run import kernels
from tests import runs
from tests.models import tiny

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs eight virtual devices")

HEADS = [(4, 2), (4, 1), (4, 4), (8, 2), (6, 2), (6, 3), (9, 3), (3, 3), (12, 4), (1, 1)]
PACKED = tiny.pack([[3, 9], [24], [1, 5, 18], [7, 7], [2, 22], [11, 2, 3], [20], [6, 6, 6, 6]], 24)


def plain(query, key, value, segments):
    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)


def results(attend, arrays, segments, shardings=None):
    """The output and the three gradients. Arrays of five dimensions are mapped, with the same segments."""

    def loss(arrays):
        if shardings:
            arrays = jax.lax.with_sharding_constraint(arrays, shardings)
        call = functools.partial(attend, segments=segments)
        output = (jax.vmap(call) if arrays[0].ndim == 5 else call)(*arrays)
        return jnp.sin(output).sum(), output

    return jax.jit(jax.grad(loss, has_aux=True))(arrays)


def operands(lead, heads, key_heads):
    numbers = np.random.default_rng(0)
    return [3 * tiny.draw(numbers, (*lead, 24, count, 8)) for count in (heads, key_heads, key_heads)]


def mesh_of(*sizes):
    return Mesh(np.reshape(jax.devices()[: math.prod(sizes)], sizes), tuple("abc"[: len(sizes)]))


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.core), *range(1, 10)])
def test_operands_may_be_split_in_any_way(seed):
    draw = random.Random(seed)
    mesh = mesh_of(*draw.choice([(2, 2, 2), (4, 2), (2, 4), (8,), (3, 2), (6,), (2, 2)]))
    lead = draw.choice([(1,), (2,), (3,), (4,), (2, 2), (3, 1)])
    arrays = operands(lead, *draw.choice(HEADS))
    segments = draw.choice([None, PACKED["segments"][: lead[-1]]])

    def sharding():
        places = {axis: draw.choice([0, -4, -3, -3, -2, -2, -2, -1, None]) for axis in mesh.axis_names}
        spec = [()] * arrays[0].ndim
        for axis in draw.sample(mesh.axis_names, len(places)):
            if places[axis] is not None:
                spec[places[axis]] += (axis,)
        return NamedSharding(mesh, PartitionSpec(*spec))

    with kernels.cudnn_on_cpu():
        found = results(cudnn.attend, arrays, segments, [sharding() for _ in arrays])
    tiny.assert_close(found, results(plain, arrays, segments))


def test_a_window_holds_in_rows_that_are_not_packed():
    arrays, earliest = operands((2,), 4, 2), np.arange(24)[None] - 4

    def windowed(query, key, value, segments):
        return jax.nn.dot_product_attention(query, key, value, is_causal=True, local_window_size=(4, 0))

    with kernels.cudnn_on_cpu():
        sharding = NamedSharding(mesh_of(2, 2), PartitionSpec("a", "b"))
        found = results(functools.partial(cudnn.attend, earliest=earliest), arrays, None, sharding)
    tiny.assert_close(found, results(windowed, arrays, None))


@pytest.mark.parametrize(
    ("rows", "heads", "spec", "queries", "key_heads"),
    [
        (2, (8, 4), ("b", None, "a"), (1, 24, 2, 8), 1),
        (2, (16, 4), (None, "b", "a"), (2, 24, 2, 8), 1),  # More devices than key heads.
        (2, (4, 4), (None, "b", "a"), (1, 24, 1, 8), 1),  # More than heads, so rows take the rest.
        (1, (9, 3), (None, None, "a"), (1, 24, 3, 8), 1),  # Padded to 12.
    ],
)
def test_no_device_does_more_than_its_share(monkeypatch, rows, heads, spec, queries, key_heads):
    seen, backward = [], kernels._backward

    def spy(query, key, *rest, **options):
        seen.append((query.shape, key.shape[2]))
        return backward(query, key, *rest, **options)

    monkeypatch.setattr(kernels, "_backward", spy)
    arrays = operands((rows,), *heads)
    with kernels.cudnn_on_cpu():
        found = results(cudnn.attend, arrays, None, NamedSharding(mesh_of(4, 2), PartitionSpec(*spec)))
    tiny.assert_close(found, results(plain, arrays, None))
    assert seen == [(queries, key_heads)]


@pytest.mark.core
def test_jax_alone_pairs_queries_with_the_wrong_key_heads():
    """The reason for all this, and the proof that its partition rules do run here."""
    arrays, split = operands((2,), 4, 2), NamedSharding(mesh_of(4), PartitionSpec(None, None, "a"))

    def bare(*qkv, segments):
        return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn")

    with kernels.cudnn_on_cpu():
        whole, parts = results(bare, arrays, None), results(bare, arrays, None, split)
    tiny.assert_close(whole, results(plain, arrays, None))
    assert not np.allclose(parts[1], whole[1], atol=0.1)


def rows(split, packed):
    fields = PACKED if packed else ("inputs", "targets")
    return [{name: PACKED[name][row] for name in fields} for row in range(8)]


def assert_same_gradients(model, layout, **axes):
    sizes = [
        "model.layers=1",
        "model.vocab_size=48",
        "train.batch_size=8",
        "loss=next_token",
        "optimizer=sgd",
    ]
    data = f"+data={{_target_: {__name__}.rows, packed: false}}"

    def gradients(kernel, *overrides):
        with kernels.cudnn_on_cpu() if kernel == "cudnn" else contextlib.nullcontext():
            program = runs.program(*sizes, data, *model, f"model.attention={kernel}", *overrides, recipe=None)
            return runs.drawn_gradient(program)[2:]

    tiny.assert_close(gradients("cudnn", *layout, *runs.mesh(**axes)), gradients("xla", *runs.mesh()))


def llama(heads, key_heads):
    sizes = {"width": 24 * heads, "heads": heads, "kv_heads": key_heads, "mlp_width": 24}
    return ["model=llama", *(f"model.{name}={size}" for name, size in sizes.items())]


@pytest.mark.parametrize(
    ("model", "layout", "axes"),
    [
        pytest.param([], [], {"tensor": 4}, marks=pytest.mark.core),
        (["data.packed=true"], [], {"context": 2, "tensor": 4}),
        (["data.packed=true", "train.ensemble.size=4"], ["train.ensemble.axis=data"], {"data": 2, "fsdp": 2}),
    ],
)
def test_the_transformer_layout_with_few_key_heads(model, layout, axes):
    assert_same_gradients([*llama(4, 2), *model], ["layout=transformer", *layout], **axes)


@pytest.mark.parametrize("seed", range(4))
def test_random_models_under_random_layouts(seed):
    draw = random.Random(seed)
    heads, key_heads = draw.choice(HEADS)
    scanned = [*llama(heads, key_heads), "model.scan=true", "model.layers=2"]
    gpt = ["model=gpt", f"model.width={24 * heads}", f"model.heads={heads}"]
    mapped = draw.choice(
        [[], ["train.ensemble.size=2"], ["train.per_example={enabled: true, clip_norm: 0.5}"]]
    )
    model = [*draw.choice([llama(heads, key_heads), scanned, gpt]), *mapped]
    model += [f"data.packed={draw.choice(['true', 'false'])}"]

    sizes = draw.choice([(2, 2, 2), (1, 2, 4), (1, 4, 2), (2, 1, 4), (2, 4, 1), (1, 2, 3), (1, 1, 8)])
    specs = ["[any, context, tensor]", "[any, tensor, context]", "[any, null, [context, tensor]]"]
    own = [
        f"+layout.activations.{name}={{match: 'blocks/*/attn/{name}', spec: {draw.choice(specs)}}}"
        for name in draw.sample("qkv", draw.randint(1, 3))
    ]
    columns = "+layout.params.columns={match: 'blocks/*/attn/*/kernel', split: tensor}"
    layout = draw.choice(
        [
            ["layout=transformer"],
            ["layout=transformer", "~layout.activations.cudnn"],
            ["layout=fsdp", *own],
            ["layout=replicated", columns, *own[1:]],
        ]
    )
    layout += draw.choice([[], ["+layout.remat.blocks={match: 'blocks/*'}"]])
    assert_same_gradients(model, layout, **dict(zip(("fsdp", "context", "tensor"), sizes, strict=True)))
