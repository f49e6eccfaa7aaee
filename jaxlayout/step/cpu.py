"""Where the defaults for running on CPU are slow or wasteful."""

import ctypes
import platform
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxlayout.trace import equations

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX = -1, -2, -4
_FEW_BYTES = 16 << 20


def is_cpu(mesh: Mesh | AbstractMesh) -> bool:
    return isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "cpu"


def compiler_options(traced: jax.stages.Traced, gathered_bytes: int) -> dict[str, Any]:
    """Speed comes first, unless the program gathers or computes something twice in order to save memory."""
    saving = any(eqn.primitive.name == "remat2" for eqn in equations.every(traced.jaxpr))
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if saving or gathered_bytes > _FEW_BYTES:
        # The default scheduler starts all that it can at once, such as gathering every layer's weights.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if saving and gathered_bytes:
        # Otherwise all layers' whole gradients are held for one sum.
        options["xla_disable_hlo_passes"] = "cpu-all-reduce-combiner"
    return options


def run_steps_inline() -> None:
    """glibc keeps a freed block of over 64 MiB for the main thread alone. No effect once JAX has started."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def keep_freed_memory() -> None:
    """glibc returns a step's temporaries to the kernel, and faulting them in again is a quarter of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for setting, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1), (_TOP_PAD, 64 << 20)):
            mallopt(setting, value)
