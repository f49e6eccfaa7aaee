import jax
import pytest

from jaxlayout.models import cudnn


@pytest.fixture(autouse=True)
def _exact_matmuls():
    """An accelerator's default precision is too coarse for these comparisons."""
    with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
        yield


@pytest.fixture
def plain_attention_as_cudnn(monkeypatch):
    """Takes the path around cuDNN's kernel on any device, with XLA's attention in the kernel's place."""
    plain = jax.nn.dot_product_attention
    monkeypatch.setattr(cudnn, "obstacle", lambda *_: None)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, implementation=None, **k: plain(*a, **k))
