"""Everything in examples/ runs, and learns."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxlayout.errors import UserError
from tests.runs import run

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def in_examples(monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_the_linen_classifier_learns_real_digits(tmp_path):
    pytest.importorskip("sklearn")
    assert run(tmp_path, "train.steps=60", recipe="linen_digits.yaml")[-1]["eval_accuracy"] > 0.85


def test_the_nnx_language_model_learns(tmp_path):
    lines = run(tmp_path, "train.steps=20", "data.length=8", "mesh.simulate=4", recipe="nnx_text.yaml")
    assert lines[-1]["eval_loss"] < lines[0]["loss"] - 1


def test_the_equinox_regression_learns(tmp_path):
    pytest.importorskip("equinox")
    lines = run(tmp_path, "train.steps=150", recipe="equinox_waves.yaml")
    assert lines[-1]["eval_loss"] < lines[0]["loss"] / 2


@pytest.mark.core
def test_your_own_loop_resumes_on_another_mesh(tmp_path, monkeypatch, capsys):
    def own_loop(name, *overrides):
        monkeypatch.setattr(sys, "argv", ["own_loop.py", f"run_dir={tmp_path / name}", *overrides])
        found = runpy.run_path("own_loop.py")
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        return found["state"], {int(line[1]): float(line[3]) for line in lines}

    alone = own_loop("alone", "mesh.simulate=1")[1] | own_loop("alone", "mesh.simulate=1")[1]
    state, split = own_loop("split", "mesh.simulate=4", "mesh=fsdp")
    assert state["optimizer"][0].mu["up"].addressable_shards[0].data.shape == (32, 64)
    split |= own_loop("split", "mesh.simulate=8", "mesh.axes.fsdp=2")[1]
    assert list(split) == list(range(1, 21)) and alone[20] < alone[1] / 2
    np.testing.assert_allclose(list(split.values()), list(alone.values()), rtol=1e-5)
    with pytest.raises(UserError, match="other random numbers"):
        own_loop("split", "mesh.simulate=1", "prng.seed=1")
