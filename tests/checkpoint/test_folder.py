import os
from pathlib import Path

import pytest

from jaxlayout.checkpoint import filesystem, folder
from jaxlayout.checkpoint.format.reader import open_checkpoint
from jaxlayout.checkpoint.restore import restore
from jaxlayout.errors import UserError
from tests.checkpoint.states import bits, random, save, targets

TREE = {"params": {"w": random(4)}}


@pytest.fixture(params=["disk", "object store"])
def run(request, tmp_path, monkeypatch):
    """Steps 2, 9 and 10. The object store is a local folder in which nothing may be renamed."""
    if request.param == "object store":
        monkeypatch.setattr(filesystem, "is_local", lambda _: False)
        monkeypatch.setattr(
            filesystem, "kvstore", lambda *parts: {"driver": "file", "path": os.path.join(*parts, "")}
        )
        monkeypatch.setattr(filesystem, "as_path", Path)
        monkeypatch.setattr(filesystem.os, "rename", None)
    for step in (10, 2, 9):
        save(folder.step_path(tmp_path, step), TREE, step=step)
    (tmp_path / "checkpoints" / "notes").mkdir()
    return tmp_path


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.core
def test_prune_keeps_the_newest_and_what_is_not_ours(run):
    assert folder.steps(run) == [2, 9, 10]
    folder.prune(run, None)
    folder.prune(run, 2)
    assert names(run) == ["10", "9", "notes"]
    assert open_checkpoint(run).step == 10
    assert bits(restore(open_checkpoint(run), targets(TREE))) == bits(TREE)


def test_a_kill_in_a_save_or_a_removal_leaves_no_step(run, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    staging = filesystem.stage(folder.step_path(run, 11))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(filesystem, "delete", killed)
        folder.prune(run, 2)
    assert folder.steps(run) == [9, 10]
    assert open_checkpoint(run).step == 10
    with pytest.raises(UserError, match="unfinished"):
        open_checkpoint(staging)
    folder.clear_unfinished(run)
    assert names(run) == ["10", "9", "notes"]


def test_set_aside_deletes_nothing(tmp_path):
    for expected in ("5.damaged", "5.damaged-2"):
        assert folder.set_aside(save(folder.step_path(tmp_path, 5), TREE)).name == expected
    folder.prune(tmp_path, 1)
    folder.clear_unfinished(tmp_path)
    assert (folder.steps(tmp_path), names(tmp_path)) == ([], ["5.damaged", "5.damaged-2"])
    with pytest.raises(UserError, match="no finished checkpoint"):
        open_checkpoint(tmp_path)
