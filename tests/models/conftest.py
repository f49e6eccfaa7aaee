import jax
import pytest


@pytest.fixture(autouse=True)
def _exact_matmuls():
    """An accelerator's default precision is too coarse for these comparisons."""
    with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
        yield
