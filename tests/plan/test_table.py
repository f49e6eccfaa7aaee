"""The plain plan, and each built-in recipe's layout."""

import os
import re
from pathlib import Path

import jax
import pytest

from jaxlayout.config.recipes import options
from tests.plan.plans import STACK, output, plan
from tests.runs import REGRESSION, mesh

STORED = Path(__file__).parent / "layouts"
SMALL_MESH = [*mesh(data=2, fsdp=4), "data=synthetic", "data.length=64", "train.batch_size=16"]
RECIPES = {
    "llama-70b": ["mesh.simulate=64"],
    "qwen3-30b-a3b": ["mesh.simulate=32"],
    "llama-8b": ["mesh.simulate=8"],
    "moe": [*SMALL_MESH[3:], *mesh(fsdp=2, expert=2, tensor=2)],
    "quickstart": SMALL_MESH,
    "shakespeare": SMALL_MESH,
    "sweep": [*SMALL_MESH[3:], *mesh(data=2, fsdp=2)],
}


def rows(text):
    """Without the padding and the rules, so that one longer name changes one line."""
    return [re.sub(r"  +", " | ", line.strip()) for line in text.splitlines() if line.strip(" ─")]


@pytest.mark.core
def test_json_has_the_fixed_form():
    found = plan(STACK, *mesh(fsdp=4, tensor=2))
    assert found["mesh"] == {"data": 1, "fsdp": 4, "tensor": 2}
    assert {array["path"]: array for array in found["arrays"]}["params/layer/up/kernel"] == {
        "path": "params/layer/up/kernel",
        "shape": [3, 64, 256],
        "dtype": "float32",
        "spec": [None, "fsdp", "tensor"],
        "shard_shape": [3, 16, 128],
        "memory": "device",
        "rule": "up",
    }
    params = 2 * 3 * 16 * 128 * 4
    assert found["bytes_per_device"] == {"params": params, "optimizer": 2 * params + 4}


def test_layers_that_are_alike_fold_into_one_row():
    odd = "+layout.params.odd={match:blocks/2/up/kernel,spec:[]}"
    lines = rows(output(f"+recipe={REGRESSION}", "model.layers=5", *mesh(fsdp=2), odd))
    assert (
        "params/blocks/{0..4}/down/kernel | 128 x 32 | float32 | [fsdp, null] | 64 x 32 | 40.0 KiB | fsdp"
        in lines
    )
    assert (
        "params/blocks/2/up/kernel | 32 x 128 | float32 | [null, null] | 32 x 128 | 16.0 KiB | odd" in lines
    )
    assert sum(line.startswith("params/blocks/{0,1,3,4}/up/kernel") for line in lines) == 1


@pytest.mark.core
def test_nothing_is_allocated():
    before = sum(array.nbytes for array in jax.live_arrays())
    found = plan(STACK, "model.width=16384", "model.layers=1000", "data.length=1", "--hardware", "v5e-16")
    assert found["bytes_per_device"]["params"] * 16 > 7 * 2**40
    assert sum(array.nbytes for array in jax.live_arrays()) < before + 2**16


def test_names_stay_text_and_the_models_output_stays_out_of_the_json(capsys):
    model = ["model._target_=tests.plan.models.Named", "+model.name='[red]a\x1b[2J'", *mesh(fsdp=2)]
    text = output(STACK, *model)
    assert "parts/[red]a\\x1b[2J/up/kernel" in text and "\x1b" not in text
    assert plan(STACK, *model)["arrays"]
    assert "the model's own output" in capsys.readouterr().err


def test_every_recipe_has_a_stored_layout():
    # chat and finetune take their models' shapes from the hub.
    assert sorted(RECIPES) == sorted(set(options("recipe")) - {"chat", "finetune"})


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_layout_is_the_stored_one(recipe):
    """After a change that is meant, run this with UPDATE_LAYOUTS=1 and commit the files."""
    file, found = STORED / f"{recipe}.txt", rows(output(f"+recipe={recipe}", *RECIPES[recipe]))
    if os.environ.get("UPDATE_LAYOUTS"):
        file.write_text("\n".join(found) + "\n")
    assert found == file.read_text().splitlines()
