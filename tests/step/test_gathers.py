"""What FSDP and remat compile to."""

import re

import jax
import jax.numpy as jnp
import pytest

from jaxlayout.errors import UserError
from jaxlayout.layout.mesh import abstract_mesh
from jaxlayout.step.passes.gather import Weight
from jaxlayout.step.program import Program
from jaxlayout.step.rewrite import remat_mark, rewritten
from tests.adapters.test_contract import needs_equinox, sample
from tests.runs import assert_close, first_gradient, mesh, program

WIDE = [*mesh(fsdp=8), "model.width=256", "model.dropout=0", "data.length=1", "train.batch_size=8"]
LAYER_BYTES = 2 * 256 * 1024 * 4


@pytest.mark.parametrize(
    "model",
    [
        pytest.param([], id="unrolled", marks=pytest.mark.core),
        pytest.param(["+layout.remat.b={match:blocks/*}"], id="unrolled with remat"),
        pytest.param(sample("nnx"), id="NNX scan", marks=pytest.mark.core),
        pytest.param([*sample("linen"), "+layout.remat.b={match:stack}"], id="Linen scan with remat"),
        pytest.param(sample("equinox"), id="Equinox scan", marks=needs_equinox),
    ],
)
def test_temporaries_do_not_grow_with_every_layers_gathered_weights(model):
    few, many = (program(*model, *WIDE, f"model.layers={layers}").compile_step() for layers in (2, 6))
    growth = many.memory_analysis().temp_size_in_bytes - few.memory_analysis().temp_size_in_bytes
    # A layer's own shard of its gradient is an eighth of its weights.
    assert growth / 4 < 0.2 * LAYER_BYTES
    gathered = re.findall(r"f32\[([\d,]+)\]\S* all-gather\(", many.as_text())
    assert {"256,1024", "1024,256"} <= {shape.removeprefix("1,") for shape in gathered}


def test_fsdp_moves_weights_and_not_activations():
    text = program(*mesh(fsdp=8), "data.length=7").compile_step().as_text()
    moved = re.findall(r"f32\[([\d,]*)\]\S* (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text)
    assert moved and not any("7" in shape.split(",") for shape in moved)


@pytest.mark.core
@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: x @ w[1].T.astype(jnp.bfloat16),
        lambda w, x: x @ w.reshape(16, 8).T,
        lambda w, x: jax.jit(jnp.matmul)(x, w[0]),
        lambda w, x: jax.checkpoint(lambda w: jnp.sin(x @ w[0]))(w),
        lambda w, x: jax.lax.fori_loop(0, 2, lambda i, h: jnp.tanh(h @ w[i]), x),
        lambda w, x: jax.lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: x @ w[1]),
        lambda w, x: jax.lax.scan(lambda h, w: (h @ w, w), x, w)[1] * 2,
    ],
    ids=["index", "reshape", "jit", "checkpoint", "fori_loop", "cond", "passed through a scan"],
)
def test_any_use_of_a_weight_is_constrained_and_keeps_its_gradient(use):
    w, x = jnp.sin(jnp.arange(128.0)).reshape(2, 8, 8), jnp.cos(jnp.arange(32.0)).reshape(4, 8)
    real = jax.make_mesh((2,), ("fsdp",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def loss(w):
        weight = Weight(w, ((), ("fsdp",), ()), ((), (), ()))
        return rewritten(lambda w: use(w, x).sum(), weight, real.abstract_mesh)

    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.jit(jax.grad(lambda w: use(w, x).sum()))(w)
    with jax.set_mesh(real):
        traced = jax.jit(jax.grad(loss)).trace(w)
        assert re.search(r"spec=P\(None, None(, None)?\)", str(traced.jaxpr))
        assert jnp.allclose(traced.lower().compile()(w), jax.device_get(wanted), atol=1e-5)


def test_remat_that_cannot_be_applied_is_refused():
    def branch(x):
        with remat_mark("expert", "full"):
            return jnp.sin(x)

    with pytest.raises(UserError, match="inside JAX's `cond`"):
        rewritten(lambda x: jax.lax.cond(x > 0, branch, jnp.cos, x), jnp.ones(()), abstract_mesh({"data": 1}))


def gathers(*overrides):
    built = program(*mesh(fsdp=8), "model.width=64", "model.layers=2", "train.batch_size=8", *overrides)
    return len(re.findall(r"f32\[(?:64,256|256,64)\]\S* all-gather\(", built.compile_step().as_text()))


@pytest.mark.core
def test_on_cpu_a_weight_is_gathered_once_only_where_its_activations_are_larger():
    # A device's 52 rows of 64 + 256 features are just more than 64 x 256.
    assert gathers("data.length=52") == 4
    assert gathers("data.length=51") == 7  # The first product's input needs no gradient.
    assert gathers("data.length=52", "+layout.remat.b={match:blocks/*}") >= 7


@pytest.mark.core
@pytest.mark.parametrize("model", [[], sample("nnx")], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("rules", ["{match:**/kernel,split:fsdp}", "{match:**/kernel,spec:[...,data,fsdp]}"])
def test_weights_that_are_gathered_once_get_one_devices_gradients(model, rules):
    long = [*model, "data.length=64"]
    split = program(*long, *mesh(data=2, fsdp=4), f"+layout.params.all={rules}")
    assert "remat2" not in str(split.trace_step().jaxpr)
    assert_close(first_gradient(split)[2], first_gradient(program(*long))[2])


def test_an_accelerator_gathers_again_whatever_the_activations():
    built = program(*mesh(fsdp=8), "model.width=64", "train.batch_size=8", "data.length=512")
    elsewhere = Program(built.arrangement, abstract_mesh(built.arrangement.layout.mesh))
    assert "remat2" in str(elsewhere.trace_step().jaxpr) and "remat2" not in str(built.trace_step().jaxpr)
