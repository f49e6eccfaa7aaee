import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxlayout.step.passes.plain_products import plain_product
from jaxlayout.step.passes.tall_products import tall_product


@st.composite
def products(draw):
    """An einsum's three subscripts and its sizes, with up to two dimensions of each kind, in any order."""
    shared, summed, rows, columns = (names[: draw(st.integers(0, 2))] for names in ("ab", "cd", "ef", "gh"))
    left, right = ("".join(draw(st.permutations(shared + summed + own))) for own in (rows, columns))
    sizes = {name: draw(st.sampled_from([2, 3, 4, 1, 0])) for name in "abcdefgh"}
    numbers = tuple(
        tuple(tuple(map(side.index, names)) for side in (left, right)) for names in (summed, shared)
    )
    result = shared + "".join(name for name in left + right if name in rows + columns)
    return left, right, result, sizes, numbers


@pytest.mark.core
@settings(max_examples=60)
@given(products())
def test_any_product_equals_numpys(product):
    left, right, result, sizes, numbers = product
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, [sizes[name] for name in side]).astype("f4") for side in (left, right))
    found = jax.jit(lambda a, b: plain_product(jax.lax.dot_general, a, b, numbers))(a, b)
    np.testing.assert_array_equal(found, np.einsum(f"{left},{right}->{result}", a, b), strict=True)


@pytest.mark.core
@pytest.mark.parametrize("rows", [512, 771, 1031, 4096])
@pytest.mark.parametrize("wanted", [0, 1, (0, 1)])
def test_a_tall_products_gradients_equal_numpys(rows, wanted):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, shape).astype("f4") for shape in ((rows, 3), (3, 5), (rows, 5)))
    found = jax.jit(jax.grad(lambda a, b: jnp.vdot(tall_product(jax.lax.dot_general, a, b), c), wanted))(a, b)
    exact = (c @ b.T, a.T @ c)
    jax.tree.map(np.testing.assert_array_equal, found, jax.tree.map(exact.__getitem__, wanted))
