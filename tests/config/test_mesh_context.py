import jax
import pytest

from jaxlayout.cli.main import main
from tests import runs

MODULE = """
import jax
from tests.samples.regression import Model, data, loss

mesh = jax.make_mesh((4,), ("x",))
{}
"""
TINY = ("model.layers=1", "train.steps=2", *runs.mesh(fsdp=2))


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    return runs.losses(runs.run(tmp_path_factory.mktemp("plain"), *TINY))


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:`with mesh")
@pytest.mark.parametrize(
    ("target", "line"),
    [
        ("model.Model", "jax.set_mesh(mesh)"),
        ("loss.loss", "mesh.__enter__()"),
        ("data.data", "jax.sharding.use_abstract_mesh(mesh.abstract_mesh).__enter__()"),
    ],
)
def test_a_mesh_that_is_set_on_import_is_ignored(tmp_path, monkeypatch, caplog, wanted, target, line):
    node, name = target.split(".")
    monkeypatch.syspath_prepend(tmp_path)
    for command in ("train", "plan"):
        (tmp_path / f"meshed_{node}_{command}.py").write_text(MODULE.format(line))
    assert (
        runs.losses(runs.run(tmp_path / "run", *TINY, f"{node}._target_=meshed_{node}_train.{name}"))
        == wanted
    )
    assert f"Importing meshed_{node}_train set a mesh" in caplog.text
    assert (
        main(["plan", f"+recipe={runs.REGRESSION}", *TINY, f"{node}._target_=meshed_{node}_plan.{name}"]) == 0
    )
    assert jax.sharding.get_abstract_mesh().empty
