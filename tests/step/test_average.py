import jax
import numpy as np
import pytest

import jaxlayout
from jaxlayout.checkpoint.format.reader import Reader, open_checkpoint
from jaxlayout.errors import UserError
from tests.runs import assert_close, mesh, program, run
from tests.samples import regression

SMALL = ("model.layers=1", "data.eval_examples=16", "checkpoint.every=1", "checkpoint.keep=null")


def stored(folder, step, group):
    reader = Reader(open_checkpoint(folder / "checkpoints" / str(step)))
    return {p.partition("/")[2]: reader.read(p) for p in reader.stored.arrays if p.startswith(f"{group}/")}


def test_the_average_follows_its_formula_across_meshes_and_is_what_is_evaluated(tmp_path):
    run(tmp_path, *SMALL, "train.average.decay=0.75", "train.steps=0")
    lines = run(tmp_path, *SMALL, "train.average.decay=0.75", "train.steps=3", *mesh(fsdp=4))
    average = stored(tmp_path, 0, "params")
    for step in (1, 2, 3):
        average = {n: 0.75 * average[n] + 0.25 * a for n, a in stored(tmp_path, step, "params").items()}
        assert_close(stored(tmp_path, step, "average"), average, 1e-6)

    batch = jax.tree.map(lambda *rows: np.stack(rows), *regression.data("eval", eval_examples=16))
    up, down = ([average[f"blocks/0/{layer}/{n}"] for n in ("kernel", "bias")] for layer in ("up", "down"))
    loss, _ = regression.loss(
        lambda x: x + np.tanh(x @ up[0] + up[1]) @ down[0] + down[1], batch, keys={}, train=False
    )
    assert lines[-1]["eval_loss"] == pytest.approx(loss, rel=1e-5)

    jaxlayout.reshard(tmp_path, tmp_path.with_suffix(".moved"), ["mesh.axes.data=1", "mesh.axes.fsdp=2"])
    specs = {a["path"]: a["spec"] for a in jaxlayout.inspect(tmp_path.with_suffix(".moved"))["arrays"]}
    assert all(specs[f"average/{name}"] == specs[f"params/{name}"] for name in average)
    assert "fsdp" in specs["average/blocks/0/up/kernel"]

    with pytest.raises(UserError, match=r"train\.average is not set, but the checkpoint has average/"):
        run(tmp_path, *SMALL)


def test_a_frozen_parameter_has_no_average():
    layout = program("train.average.decay=0.9", "train.freeze='**/bias'").arrangement.layout
    assert {path.split("/")[-1] for path in layout.arrays if path.startswith("average/")} == {"kernel"}


@pytest.mark.parametrize("decay", ["1", "-0.1", "high"])
def test_a_decay_is_below_one(decay):
    with pytest.raises(UserError, match=r"train\.average\.decay must be a number from 0 to below 1"):
        program(f"train.average.decay={decay}")
