"""The command line, in real processes."""

import os
import subprocess
import sys

import pytest
import yaml

from jaxlayout.cli.main import main
from tests.runs import REGRESSION, ROOT, losses, metrics


def command(*words, cwd):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    }
    return subprocess.run([sys.executable, *words], cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.core
@pytest.mark.parametrize(
    "words", [["--help"], ["train", "--help"], ["train", "+recipe=quickstart", "train.step=1"]]
)
def test_help_and_a_misspelt_key_do_not_import_jax(words, tmp_path):
    done = command("-X", "importtime", "-m", "jaxlayout", *words, cwd=tmp_path)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "jaxlayout.errors" in imported and "jax" not in imported
    assert done.returncode == (0 if "--help" in words else 2)
    assert "train" in done.stdout if "--help" in words else "Did you mean 'train.steps'" in done.stderr
    assert "Traceback" not in done.stderr and not list(tmp_path.iterdir())


def test_cfg_job_shows_the_composed_config(capsys):
    assert main(["train", "+recipe=quickstart", "--cfg", "job", "mesh.axes.fsdp=-1", "--resolve"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["mesh"]["axes"]["data"], shown["model"]["context"]) == (1, 64)


def test_each_job_of_a_sweep_gets_its_own_process_and_folder(tmp_path):
    words = [f"+recipe={REGRESSION}", "mesh.simulate=1,2", "layout=zero1", "run_dir=sweep", "--multirun"]
    words += ["model.layers=1"]
    done = command("-m", "jaxlayout.train", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for job, devices in enumerate([1, 2]):
        assert f'"data": {devices}' in (tmp_path / f"sweep/{job}/layout.json").read_text()
    assert losses(metrics(tmp_path / "sweep/0")) == pytest.approx(
        losses(metrics(tmp_path / "sweep/1")), rel=1e-5
    )
    assert "step 4/4  loss" in done.stdout and "\x1b" not in done.stdout


def test_a_mistake_in_any_job_of_a_sweep_shows_before_the_first(tmp_path, capsys):
    assert (
        main(["train", f"+recipe={REGRESSION}", "-m", "train.batch_size=8,0", f"run_dir={tmp_path}/s"]) == 2
    )
    assert "at least 1" in capsys.readouterr().err and not (tmp_path / "s").exists()


def test_an_exception_in_the_users_module_keeps_its_traceback(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def loss(model, batch, *, keys, train):\n    raise ValueError('mine')\n"
    )
    # -P leaves the working directory off the path, as the installed command does.
    done = command(
        "-P", "-m", "jaxlayout", "train", f"+recipe={REGRESSION}", "loss._target_=mine.loss", cwd=tmp_path
    )
    assert done.returncode not in (0, 2) and 'mine.py", line 2' in done.stderr
    assert not (tmp_path / "outputs").exists()


def test_an_unknown_command_gets_the_nearest_and_control_characters_stay_text(capsys):
    assert main(["plna\x1b[2J"]) == 2
    shown = capsys.readouterr().err
    assert "\x1b" not in shown and "plan" in shown
