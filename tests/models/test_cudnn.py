"""cuDNN's attention: what can be checked on any machine, and against XLA's on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlayout.models import cudnn
from tests.models import tiny

CASES = pytest.mark.parametrize(
    ("packed", "mapped"),
    [(packed, mapped) for packed in (False, True) for mapped in (None, "examples", "members")],
)


def traced_gradient(kernel, dtype, packed, mapped):
    batch = tiny.pack([[40, 50, 30], [128], [1, 99]], 128) if packed else tiny.batch_of(3, 128)
    loss, state = tiny.loss_function(tiny.build("llama", width=64, attention=kernel))
    function = jax.grad(lambda s, b: loss(jax.tree.map(lambda x: (x / 2).astype(dtype), s), b)[0])
    if mapped == "examples":
        function, batch = jax.vmap(function, (None, 0)), jax.tree.map(lambda x: x[:, None], batch)
    if mapped == "members":
        function, state = (
            jax.vmap(function, (0, None)),
            jax.tree.map(lambda x: np.stack([x, -np.asarray(x)]), state),
        )
    return jax.jit(function).trace(state, batch), (state, batch)


@CASES
def test_it_lowers_for_cuda_without_a_gpu(monkeypatch, packed, mapped):
    # JAX asks the driver for its versions while it traces, and offers no public way to answer for it.
    internals = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(internals, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(internals, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(internals, "is_cuda_compute_capability_equal", lambda _: False)
    monkeypatch.setattr(cudnn, "obstacle", lambda *_: None)
    traced, _ = traced_gradient("cudnn", jnp.bfloat16, packed, mapped)
    assert "SoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_mapping_packed_rows_changes_nothing(plain_attention_as_cudnn):
    inputs = tuple(tiny.draw(np.random.default_rng(0), (3, 3, 2, 5, 2, 4)))
    segments = tiny.pack([[2, 3], [4]], 5)["segments"]
    mask = segments[:, None, :, None] == segments[:, None, None, :]

    def results(attend):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda qkv: jnp.sin(attend(*qkv, mask=mask)).sum())))(
            inputs
        )

    tiny.assert_close(
        results(cudnn.attend), results(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    )


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
@CASES
def test_it_is_as_close_to_float32_as_plain_attention(packed, mapped):
    def gradients(kernel, dtype):
        traced, arguments = traced_gradient(kernel, dtype, packed, mapped)
        compiled = traced.lower().compile()
        flat = np.concatenate([np.ravel(x) for x in jax.tree.leaves(compiled(*arguments))])
        return flat, compiled.as_text().count('custom_call_target="__cudnn$fmha')

    (exact, _), (plain, _) = gradients("xla", jnp.float32), gradients("xla", jnp.bfloat16)
    fused, calls = gradients("auto", jnp.bfloat16)
    assert np.linalg.norm(fused - exact) < 1.5 * np.linalg.norm(plain - exact) < 0.1 * np.linalg.norm(exact)
    assert calls == 2, "one forward and one backward"
