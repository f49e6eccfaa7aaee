"""Meshes across slices and hosts, of devices that are only described."""

import itertools
from dataclasses import dataclass

import pytest

from jaxlayout.config.schema import MeshConfig
from jaxlayout.errors import UserError
from jaxlayout.layout.mesh import build_mesh
from jaxlayout.plan.cost.hardware import load_hardware

pytestmark = pytest.mark.core


@dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"
    coords: tuple = ()
    core_on_chip: int = 0


def tpus(slices):
    places = itertools.product(range(slices), range(2), range(2))
    return [Device(n, s, s, "tpu", "TPU v4", (x, y, 0)) for n, (s, x, y) in enumerate(places)]


def accepts(function, *arguments):
    try:
        function(*arguments)
    except UserError:
        return False
    return True


def test_tpu_slices_need_dcn_and_the_advice_works():
    axes = {"data": 1, "fsdp": -1}
    with pytest.raises(UserError, match=r"2 TPU slices.*\+mesh.dcn.fsdp=2"):
        build_mesh(MeshConfig(axes), tpus(2))
    mesh = build_mesh(MeshConfig(axes, {"fsdp": 2}), tpus(2))
    assert [device.slice_index for device in mesh.devices.flat] == [0, 0, 0, 0, 1, 1, 1, 1]


def test_hosts_of_different_sizes():
    with pytest.raises(UserError, match="from 4 to 8 devices"):
        build_mesh(MeshConfig({"data": -1}, {"data": 2}), [Device(n, n // 8, n // 8) for n in range(12)])


@pytest.mark.parametrize("count", [4, 8, 16, 24, 64])
def test_plan_accepts_the_dcn_that_a_launch_does(count):
    """With one process a host, or one a GPU."""
    launches = [[Device(n, n // 8, n // each) for n in range(count)] for each in (8, 1)]
    for parts in range(1, count + 2):
        mesh = MeshConfig({"data": -1}, {"data": parts})
        trains = any(accepts(build_mesh, mesh, devices) for devices in launches)
        assert accepts(load_hardware(f"h100-{count}").fast_devices, mesh) == trains, parts
