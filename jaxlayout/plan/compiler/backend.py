"""Finds devices to compile for: a TPU's description, this machine's own, or virtual ones."""

import contextlib
import importlib.util
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from jaxlayout.config.schema import MeshConfig
from jaxlayout.errors import UserError, log
from jaxlayout.layout.mesh import build_mesh, fewest_devices
from jaxlayout.plan.cost.hardware import Hardware

MAX_VIRTUAL_DEVICES = 1024


@dataclass(frozen=True)
class Backend:
    devices: list[jax.Device]
    description: str
    is_target: bool
    """Whether this is the compiler that the planned hardware would use."""

    def mesh(self, config: MeshConfig, sizes: Mapping[str, int]) -> Mesh:
        sliced = self.devices[0].platform == "tpu"
        # One process stands in for every host, so `dcn` has nothing to tell apart.
        return build_mesh(MeshConfig(sizes, config.dcn if sliced else {}), self.devices)


def reserve_devices(config: MeshConfig, hardware: Hardware | None, compiling: bool) -> None:
    """Call this before JAX starts. It keeps a plan off any attached TPU, and asks for virtual devices."""
    count = hardware.devices if hardware else config.simulate
    flexible = count is None and -1 in config.axes.values()
    with contextlib.suppress(RuntimeError):  # JAX has started, and `find_backend` makes do with that.
        if hardware and (hardware.tpu or not compiling) or not hardware and config.simulate:
            jax.config.update("jax_platforms", "cpu")
        chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.getenv("XLA_FLAGS", "")
        count = count or fewest_devices(config)
        if compiling and not _has_tpu_compiler(hardware) and not (flexible and chosen):
            jax.config.update("jax_num_cpu_devices", min(count, MAX_VIRTUAL_DEVICES))


def find_backend(config: MeshConfig, hardware: Hardware | None, sizes: Mapping[str, int]) -> Backend:
    count = math.prod(sizes.values())
    if hardware and _has_tpu_compiler(hardware):
        return _tpu_backend(hardware, config)
    if hardware and hardware.tpu:
        log.warning(
            f"The TPU compiler is not installed. For {hardware.name}'s own figures, install jaxlayout[tpu]."
        )
    own = jax.devices()
    if own[0].platform != "cpu" and len(own) >= count:
        kind = own[0].device_kind
        return Backend(
            own[:count], f"{count} of this machine's {kind}", bool(hardware and hardware.is_kind(kind))
        )
    if len(jax.devices("cpu")) < count:
        limit = min(len(jax.devices("cpu")), MAX_VIRTUAL_DEVICES)
        raise UserError(
            f"--compile needs {count} virtual CPU devices, but this process can have only {limit}. "
            "Plan for fewer devices, or leave out --compile."
        )
    return Backend(jax.devices("cpu")[:count], f"{count} virtual CPU device{'s' * (count > 1)}", False)


def _has_tpu_compiler(hardware: Hardware | None) -> bool:
    return bool(hardware and hardware.tpu and importlib.util.find_spec("libtpu"))


def _tpu_backend(hardware: Hardware, config: MeshConfig) -> Backend:
    from jax.experimental import topologies

    chips = hardware.fast_devices(config)
    shape = hardware.slice_shape(chips)
    # Without these, libtpu asks a cloud metadata server what it is running on.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ["TPU_ACCELERATOR_TYPE"] = f"{hardware.tpu}-{chips * hardware.cores}".replace(
        "v5e", "v5litepod"
    )
    os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
    name = f"{hardware.tpu}:{'x'.join(map(str, shape))}"
    options: dict[str, object] = {"num_slices": hardware.devices // chips} if hardware.devices > chips else {}
    if hardware.cores > 1:  # One device for each chip, as JAX presents a real one.
        options["chip_config_name"] = "megacore"
    if chips < 4:  # Less than the chips of one host.
        options["chips_per_host_bounds"] = (*shape, 1)[:3]
    try:
        devices = topologies.get_topology_desc(name, platform="tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The TPU compiler cannot describe {hardware.name} as {name}: {error}") from None
    return Backend(devices, f"the TPU compiler, for {name}", True)
