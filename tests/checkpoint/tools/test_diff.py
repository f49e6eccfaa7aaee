import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from orbax.checkpoint import v1

from jaxlayout.checkpoint.tools.diff import _compare, diff
from jaxlayout.cli.diff import main
from jaxlayout.errors import UserError
from tests.checkpoint.states import random, save, state


@pytest.mark.core
def test_layouts_do_not_matter_and_values_do(saved, tmp_path, capsys):
    assert main([str(saved), str(save(tmp_path / "same", state(), fsdp=8))]) == 0
    changed = state()
    changed["params"]["blocks"][1]["kernel"] = random(16, 8, seed=1) + np.eye(16, 8, dtype=np.float32) / 4
    other = str(save(tmp_path / "other", changed, fsdp=2))
    assert main([str(saved), other]) == 1
    assert "params/blocks/1/kernel: 8 of 128 values differ, largest error 0.25\n" in capsys.readouterr().out
    assert main([str(saved), other, "--atol", "0.26"]) == 0
    assert main([str(saved), other, "--only", "optimizer/0/nu/**"]) == 0


def test_every_kind_of_difference(tmp_path):
    pairs = {
        "same_nan": (np.float32([np.nan, np.inf]), np.float32([-np.nan, np.inf])),
        "one_nan": (np.float32([np.nan, 1]), np.float32([1, 1])),
        "zero": (np.float32([0.0]), np.float32([-0.0])),
        "shape": (np.ones(2), np.ones(3)),
        "dtype": (np.float32([1 + 2**-10]), np.ones(1, jnp.bfloat16)),
        "huge": (np.int64([2**62, -5]), np.int64([2**62 + 1, -5])),
        "bool": (np.array([True]), np.array([False])),
        "complex": (np.complex128([3]), np.complex128([4j])),
        "key": (jax.random.key(0), jax.random.key(1)),
        "impl": (jax.random.key(0), jax.random.key(0, impl="rbg")),
        "text": ("a", "b"),
    }
    for side in (0, 1):
        v1.save(
            tmp_path / "ab"[side], {name: pair[side] for name, pair in pairs.items()} | {f"only{side}": 1}
        )
    found = {d.path: d for d in diff(tmp_path / "a", tmp_path / "b")}
    assert set(found) == {*pairs, "only0", "only1"} - {"same_nan"}
    errors = {path: d.largest_error for path, d in found.items() if d.largest_error is not None}
    assert errors == {"one_nan": np.inf, "zero": 0, "dtype": 2**-10, "huge": 1, "bool": 1, "complex": 5}
    assert found["shape"].description == "shape (2,) in A, (3,) in B"
    assert found["impl"].description == "dtype key<fry> in A, key<rbg> in B"
    assert "only in A" in found["only0"].description
    loose = {d.path for d in diff(tmp_path / "a", tmp_path / "b", atol=10)}
    assert loose == {"one_nan", "shape", "dtype", "key", "impl", "text", "only0", "only1"}


@given(arrays(np.float32, (2, 8)), st.sampled_from([0, 1e-3, 10]), st.sampled_from([0, 1e-3, 2]))
def test_tolerances_mean_what_numpys_do(pair, atol, rtol):
    with np.errstate(all="ignore"):
        close = np.isclose(*pair.astype(np.float64), atol=atol, rtol=rtol, equal_nan=True)
    assert _compare(*pair, (atol, rtol))[0] == (~close).sum()


@pytest.mark.parametrize(
    ("options", "message"), [({"only": "x"}, "matches nothing"), ({"atol": -1}, "zero or more")]
)
def test_mistakes(saved, options, message):
    with pytest.raises(UserError, match=message):
        diff(saved, saved, **options)
