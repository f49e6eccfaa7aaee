"""The tools on checkpoints that stock Orbax wrote. These hold our reading of its private format."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1

from jaxlayout.checkpoint.format.reader import open_checkpoint
from jaxlayout.checkpoint.tools.diff import diff
from jaxlayout.checkpoint.tools.inspect import inspect
from jaxlayout.checkpoint.tools.reshard import reshard
from jaxlayout.checkpoint.tools.slice import read_slice
from jaxlayout.checkpoint.tools.verify import verify
from jaxlayout.errors import Damaged, UserError
from tests.checkpoint.states import bits, files, random

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
CUSTOM = {"value_type": "Tokenizer", "skip_deserialize": False}
COLUMNS = ["mesh.axes.data=2", "mesh.axes.tensor=4", "+layout.params.w={match: '**/w', spec: [null, tensor]}"]


def tree():
    mesh = Mesh(np.array(jax.devices()), ("x",))
    return {
        "model": {
            "w": jax.device_put(random(16, 8), NamedSharding(mesh, P("x"))),
            "half": jnp.asarray(random(4, dtype=jnp.bfloat16)),
            "layers": {0: jnp.zeros(3), 10: jnp.ones(3)},
        },
        "list": [np.arange(5), None, {}, (), [], jnp.int32(4)],
        "keys": jax.random.split(jax.random.key(3, impl="rbg"), 8),
        "step": 12,
        "rate": 0.1,
        "name": "tiny",
    }


def pytree_checkpointer(**options):
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))


def kinds(value):
    return jax.tree.structure(value), [isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)]


@pytest.mark.core
@pytest.mark.parametrize("form", ["v1", "ocdbt zarr2", "ocdbt zarr3", "plain zarr2", "plain zarr3"])
def test_every_form_is_read_and_resharded_for_the_code_that_wrote_it(tmp_path, form):
    source, new = tmp_path / "source", tmp_path / "new"
    if form == "v1":
        v1.save(source, tree(), custom_metadata={"note": 1})
        load = v1.load
    else:
        stock = pytree_checkpointer(use_ocdbt="ocdbt" in form, use_zarr3="zarr3" in form)
        stock.save(source, tree())
        load = stock.restore
    report = inspect(source)
    arrays = {array["path"]: array for array in report["arrays"]}
    assert (report["mesh"], report["format"], report["strings"]) == ({"x": 8}, None, {"name": "tiny"})
    assert (arrays["model/w"]["spec"], arrays["model/w"]["shard_shape"]) == (["x", None], [2, 8])
    assert [arrays["keys"][fact] for fact in ("shape", "dtype", "key_impl")] == [[8], "key<rbg>", "rbg"]
    np.testing.assert_array_equal(read_slice(source, "model/w[1:12:3, -1]"), random(16, 8)[1:12:3, -1])
    verdict = verify(source)
    assert not verdict.damage and "no checksums" in verdict.unproven[0]

    reshard(source, new, [*COLUMNS, "+layout.params.keys={match: keys, spec: [tensor]}"])
    restored = load(new)
    assert bits(restored) == bits(tree())
    assert kinds(restored) == kinds(load(source))
    assert restored["model"]["w"].sharding.shard_shape((16, 8)) == (16, 2)
    stored = open_checkpoint(new)
    assert (stored.arrays["model/w"].chunk, stored.arrays["keys"].chunk) == ((16, 2), (2, 4))
    assert (stored.layout, stored.run) == (None, None)
    assert diff(source, new) == []
    assert verify(new).damage == verify(new).unproven == ()
    if form == "v1":
        assert v1.metadata(new).custom_metadata == {"note": 1}


def test_rules_of_a_resharded_foreign_checkpoint_carry_over(tmp_path):
    v1.save(tmp_path / "a", tree())
    reshard(tmp_path / "a", tmp_path / "b", COLUMNS)
    reshard(tmp_path / "b", tmp_path / "c", ["mesh.axes.data=1", "mesh.axes.tensor=2"], dtype="bfloat16")
    stored = open_checkpoint(tmp_path / "c")
    assert stored.arrays["model/w"].chunk == (16, 4)
    assert v1.load(stored.path)["rate"] == 0.1


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    root = tmp_path_factory.mktemp("manager")
    with ocp.CheckpointManager(root, options=ocp.CheckpointManagerOptions(step_prefix="step")) as manager:
        for step in (9, 10):
            items = {
                "state": ocp.args.StandardSave(tree()["model"]),
                "table": ocp.args.ArraySave(np.arange(step)),
                "key": ocp.args.JaxRandomKeySave(jax.random.key(step)),
                "notes": ocp.args.JsonSave({"epoch": step}),
            }
            manager.save(step, args=ocp.args.Composite(**items))
    return root


def test_a_managers_latest_step_keeps_all_its_items(managed, tmp_path):
    assert inspect(managed)["step"] == 10
    reshard(managed, tmp_path / "10", COLUMNS)
    items = {
        "state": ocp.args.StandardRestore(),
        "table": ocp.args.ArrayRestore(),
        "key": ocp.args.JaxRandomKeyRestore(),
        "notes": ocp.args.JsonRestore(),
    }
    restored = ocp.CheckpointManager(tmp_path).restore(10, args=ocp.args.Composite(**items))
    expected = {"state": tree()["model"], "table": np.arange(10), "key": jax.random.key(10)}
    assert bits(dict(restored.items())) == bits(expected | {"notes": {"epoch": 10}})
    (tmp_path / "10" / "notes" / "metadata").write_text('{"epoch": 11}')
    assert verify(tmp_path / "10").damage == ("notes/metadata does not match its checksum",)


def test_only_drops_items_and_keeps_paths(managed, tmp_path):
    reshard(managed, tmp_path / "10", ["mesh.axes.data=1"], only="state/w")
    assert list(open_checkpoint(tmp_path / "10").arrays) == ["state/w"]
    restored = ocp.CheckpointManager(tmp_path).restore(10)
    assert bits(dict(restored.items())) == bits({"state": {"w": random(16, 8)}})


def test_only_keeps_an_elements_place_in_a_list(tmp_path):
    v1.save(tmp_path / "a", tree())
    reshard(tmp_path / "a", tmp_path / "b", ["mesh.axes.data=1"], only="list/5")
    assert v1.load(tmp_path / "b") == {"list": [None] * 5 + [4]}


@pytest.mark.parametrize(
    "harm",
    ["state/_METADATA", "state/_sharding", "state/manifest.ocdbt", "notes/metadata", "table/checkpoint/0"],
)
def test_a_truncated_file_is_damage(managed, tmp_path, harm):
    file = shutil.copytree(managed / "step_10", tmp_path / "c") / harm
    file.write_bytes(file.read_bytes()[:-5])
    assert harm.split("/")[0] in verify(tmp_path / "c").damage[0]


@pytest.mark.parametrize("lost", ["state", "state/_METADATA", "table/checkpoint/0"])
def test_a_missing_file_is_damage(managed, tmp_path, lost):
    path = shutil.copytree(managed / "step_10", tmp_path / "c") / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert lost.split("/")[0] in verify(tmp_path / "c").damage[0]


def test_truncated_or_missing_ocdbt_data_is_damage(tmp_path):
    v1.save(tmp_path / "c", {"w": random(64, 64)})
    largest = max(files(tmp_path / "c"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:4000])
    assert verify(tmp_path / "c").damage
    largest.unlink()
    assert verify(tmp_path / "c").damage


def test_arrays_that_orbax_wrote_over_each_other_are_damage(tmp_path):
    pytree_checkpointer().save(tmp_path / "c", {"a.b": np.ones(2), "a": {"b": np.zeros(2)}})
    with pytest.raises(Damaged, match="a/b and a.b"):
        open_checkpoint(tmp_path / "c")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"key_metadata": [{"key": "../w", "key_type": 2}]}, "folder inside a checkpoint"),
        ({"value_metadata": {"value_type": "np.ndarray", "skip_deserialize": True}}, "msgpack"),
        ({"key_metadata": [{"key": "x", "key_type": 2}], "value_metadata": CUSTOM}, "its own handler"),
    ],
)
def test_entries_that_cannot_be_read_are_refused(tmp_path, edit, message):
    pytree_checkpointer().save(tmp_path / "c", {"w": np.ones(2)})
    metadata = json.loads((tmp_path / "c" / "_METADATA").read_text())
    metadata["tree_metadata"]["('w',)"] |= edit
    (tmp_path / "c" / "_METADATA").write_text(json.dumps(metadata))
    with pytest.raises(UserError, match=message):
        open_checkpoint(epath.Path(tmp_path / "c"))
