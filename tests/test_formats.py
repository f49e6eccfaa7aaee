"""A run folder of each released format opens, and goes on as it would have. The fixtures never change."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxlayout
from jaxlayout.config.schema import FORMAT
from tests.runs import losses, mesh, run

pytestmark = pytest.mark.core
FIXTURES = Path(__file__).parent / "fixtures"
# Each fixture stopped at step 2. These are the losses of the same run, taken to step 4 without a stop.
UNDISTURBED = {1: [1.5381088, 1.4165566, 1.270008, 0.6469201], 2: [1.5369048, 1.517356, 1.6247251, 1.1623751]}
UNDISTURBED[3] = UNDISTURBED[1]  # The same run, with its chunks packed.
every_format = pytest.mark.parametrize("version", range(1, FORMAT + 1))


@every_format
def test_it_verifies_reshards_and_resumes(version, tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "run")
    assert not jaxlayout.verify(folder).damage
    jaxlayout.reshard(folder, tmp_path / "moved", ["mesh.axes.data=1", "mesh.axes.fsdp=4"])
    assert jaxlayout.diff(folder, tmp_path / "moved") == []
    lines = run(folder, "train.steps=4", *mesh(fsdp=4), recipe=folder / "config.yaml")
    np.testing.assert_allclose(losses(lines), UNDISTURBED[version], rtol=1e-5)
    assert "config differs" not in caplog.text


@every_format
def test_its_config_repeats_the_run(version, tmp_path):
    lines = run(tmp_path, "train.steps=4", recipe=FIXTURES / f"format-{version}" / "config.yaml")
    np.testing.assert_allclose(losses(lines), UNDISTURBED[version], rtol=1e-5)
