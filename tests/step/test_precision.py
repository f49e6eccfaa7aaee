"""What `train.compute_dtype` casts, and what it leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxlayout.errors import UserError
from tests.runs import program, run

HERE = "tests.step.test_precision"


class Table(nnx.Module):
    def __init__(self):
        self.places, self.gain = nnx.Param(jnp.array([1.0, 1001.0])), nnx.Param(jnp.array(0.3))


def stamps(split):
    item = {"t": 998.39, "label": 257.0, "big": 2.0**17, "pixel": 255.0, "x": 0.1}
    return [item] * 16 if split == "train" else None


def as_given(model, batch, *, keys, train):
    seen = {name: field[0] for name, field in batch.items()} | {"place": model.places[1]}
    return model.gain[...] * batch["x"].mean(), seen | {"weight": batch["x"].sum()}


STAMPS = ["~model", "~data", f"+model._target_={HERE}.Table", f"+data._target_={HERE}.stamps"]
STAMPS += [f"loss._target_={HERE}.as_given", "train.steps=2"]


@pytest.mark.core
@pytest.mark.parametrize(
    "dtype, warnings",
    [
        (
            "bfloat16",
            ["257.0 into 256 in the field 'label'", "998.39 into 1000", "in the parameter 'places'"],
        ),
        ("float16", ["131072.0 into inf in the field 'big'"]),
    ],
)
def test_a_cast_that_changes_whole_numbers_is_warned_of_once(dtype, warnings, tmp_path, caplog):
    run(tmp_path, *STAMPS, f"train.compute_dtype={dtype}")
    assert len(caplog.messages) == len(warnings) and all(text in caplog.text for text in warnings)


def test_kept_fields_and_parameters_arrive_whole_and_a_resume_reports_the_change(tmp_path, caplog):
    options = [*STAMPS, "train.compute_dtype=bfloat16"]
    line = run(tmp_path, *options, "train.keep_dtype=[t,label,pla*]")[-1]
    assert [line[name] for name in ("t", "label", "place")] == [np.float32(998.39), 257, 1001]
    assert line["x"] == float(jnp.bfloat16(0.1)) and not caplog.text
    assert run(tmp_path, *options, "train.steps=3")[-1]["label"] == 256
    assert "train.keep_dtype was ['t', 'label', 'pla*'], and is now []" in caplog.text
    with pytest.raises(UserError, match="'lable', which matches no field and no parameter.*label"):
        program(*options, "train.keep_dtype=lable")


@pytest.mark.core
def test_float64_fields_arrive_whole_with_x64_on(tmp_path):
    jax.config.update("jax_enable_x64", True)  # For every thread.
    try:
        line = run(tmp_path, *STAMPS, "train.accumulate=2")[-1]
    finally:
        jax.config.update("jax_enable_x64", False)
    assert line["t"] == pytest.approx(998.39, rel=1e-14)
