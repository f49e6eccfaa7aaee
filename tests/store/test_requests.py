"""What a checkpoint costs in requests."""

import math

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxlayout
from jaxlayout.checkpoint import boxes
from jaxlayout.checkpoint.format import packs
from jaxlayout.checkpoint.format.reader import open_checkpoint
from jaxlayout.checkpoint.restore import restore
from tests.buckets import download, upload
from tests.checkpoint.states import abstract, bits, placed, random, save, state, targets


def test_the_requests_of_a_save_follow_its_bytes(bucket, proxy, monkeypatch):
    def requests(name, arrays, rows):
        proxy.requests.clear()
        save(f"{bucket}/{name}", {"params": {f"w{i}": random(rows, 8) for i in range(arrays)}}, fsdp=8)
        return sum(".jaxlayout.lock" not in request.path for request in proxy.requests)  # Less first contact.

    least = requests("one", 1, 8)
    assert requests("many", 100, 16) == least <= 25
    monkeypatch.setattr(packs, "PACK_BYTES", 1 << 16)
    assert requests("large", 32, 1024) == least - 1 + 32 * 1024 * 8 * 4 // (1 << 16)


def test_a_slice_fetches_its_chunk_alone(bucket, proxy, monkeypatch):
    monkeypatch.setattr(boxes, "CHUNK_BYTES", 1 << 14)
    table = random(4096, 64)
    save(bucket, {"params": {"table": table}})
    proxy.requests.clear()
    np.testing.assert_array_equal(jaxlayout.read_slice(bucket, "params/table[3000]"), table[3000])
    assert [request.answered for request in proxy.requests if "/packs/" in request.path] == [(1 << 14) + 4]


def test_opening_takes_as_many_requests_for_many_arrays_as_for_one(bucket, proxy):
    counts = []
    for arrays in (1, 100):
        path = save(f"{bucket}/{arrays}", {"params": {f"w{i}": random(8) for i in range(arrays)}})
        proxy.requests.clear()
        open_checkpoint(path)
        counts.append(len(proxy.requests))
    assert math.isclose(*counts, abs_tol=2)


@pytest.mark.core
def test_stock_orbax_restores_what_a_bucket_holds(bucket, tmp_path):
    """Orbax opens no s3:// address, so it is given a copy."""
    copy = download(save(f"{bucket}/a#b?c%41 é", state()), tmp_path / "copy")
    assert bits(ocp.StandardCheckpointer().restore(copy, abstract(placed(state())[0]))) == bits(state())
    assert not jaxlayout.verify(copy).damage


@pytest.mark.parametrize("writer", ["jaxlayout", "stock Orbax"])
def test_a_checkpoint_that_was_copied_to_a_bucket_opens(bucket, tmp_path, writer):
    if writer == "jaxlayout":
        save(tmp_path / "c", state())
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "c", placed(state())[0])
    upload(tmp_path / "c", f"{bucket}/c#%41")
    jaxlayout.reshard(f"{bucket}/c#%41", f"{bucket}/moved", ["mesh.axes.data=2"])
    for name in ("c#%41", "moved"):
        assert bits(restore(open_checkpoint(f"{bucket}/{name}"), targets(state()))) == bits(state())
