"""What differs in a step between an accelerator and a CPU, as one value."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxlayout.trace import replay as equations

_FEW_BYTES = 16 << 20


class Tuning:
    """An accelerator's, which is also what a plan prices."""

    for_cpu = False

    def compiler_options(self, traced: jax.stages.Traced) -> dict[str, Any] | None:
        return None


@dataclass(frozen=True)
class CpuTuning(Tuning):
    for_cpu: bool
    gathered_bytes: int = 0

    def compiler_options(self, traced: jax.stages.Traced) -> dict[str, Any]:
        """Speed comes first, unless the program gathers or computes something twice to save memory."""
        saving = any(eqn.primitive.name == "remat2" for eqn in equations.every(traced.jaxpr))
        options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
        if saving or self.gathered_bytes > _FEW_BYTES:
            # The default scheduler starts all that it can at once, such as gathering every layer's weights.
            options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        if saving and self.gathered_bytes:
            # Otherwise all layers' whole gradients are held for one sum.
            options["xla_disable_hlo_passes"] = "cpu-all-reduce-combiner"
        return options


def is_cpu(mesh: Mesh | AbstractMesh) -> bool:
    return isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "cpu"
