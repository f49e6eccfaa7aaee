"""Proves a layout: one step under it and one on a single device, compared array by array."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxlayout.config.schema import Config, InitConfig, LayoutConfig, MeshConfig
from jaxlayout.errors import UserError, log
from jaxlayout.layout.mesh import build_mesh
from jaxlayout.run.driver import build_program, training_feed
from jaxlayout.run.start import initial_state
from jaxlayout.sizes import format_bytes
from jaxlayout.step.placement import arrange
from jaxlayout.step.program import Program

LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
"""Of an array's largest entry: the order of a float32 sum changes with the mesh."""
_NOISE = 1e-3
"""Gradients below this share of the model's largest are rounding, as an attention key's bias has."""


@dataclass
class Comparison:
    mesh: dict[str, int]
    arrays: int
    loss_error: float
    gradient_errors: dict[str, float]
    different_at_start: list[str] = field(default_factory=list)

    @property
    def wrong_gradients(self) -> dict[str, float]:
        return {
            path: error for path, error in self.gradient_errors.items() if not error <= GRADIENT_TOLERANCE
        }

    @property
    def same(self) -> bool:
        return self.loss_error <= LOSS_TOLERANCE and not self.different_at_start and not self.wrong_gradients


def check(config: Config) -> Comparison:
    if config.distributed.given:
        raise UserError(
            "check compares with a single device, so it runs in one process. Leave out `distributed`, "
            "and try a mesh that spans hosts on virtual devices with mesh.simulate=N."
        )
    if config.train.compute_dtype not in (None, "float32"):
        log.warning(f"Checking without {config.train.compute_dtype}, whose rounding would hide a fault.")
    config = replace(config, train=replace(config.train, matmul_precision="highest", compute_dtype=None))
    sharded = build_program(config)
    sharded.blueprint.task.modules  # noqa: B018  (the first trace fills the model's caches, so it has no mesh)
    alone = MeshConfig(dict.fromkeys(config.mesh.axes, 1))
    # The reference has no rules, so that remat and host memory are put to the test as well.
    rules = LayoutConfig(batch=config.layout.batch, logical=config.layout.logical)
    device = sharded.mesh.local_devices[0]
    single = Program(arrange(sharded.blueprint, alone.axes, rules, config.train), build_mesh(alone, [device]))
    state_bytes = sum(single.arrangement.layout.bytes_per_device().values())
    _refuse_if_too_large(2 * state_bytes, device)
    reference = single.compile_gradient()
    temporaries = getattr(reference.memory_analysis(), "temp_size_in_bytes", 0)
    _refuse_if_too_large(2 * state_bytes + temporaries, device)

    want_start, want_grads, want_loss = _one_step(single, reference, config.init)
    start, grads, loss = _one_step(sharded, sharded.compile_gradient(), config.init)
    if not np.isfinite(want_loss).all():
        raise UserError(
            "The first loss is not finite even on one device, so there is nothing to compare with."
        )
    floor = _NOISE * max(_largest(grad) for grad in want_grads.values())
    return Comparison(
        dict(sharded.mesh.shape),
        len(start),
        _error(loss, want_loss, 0.0),
        {path: _error(grads[path], want, floor) for path, want in want_grads.items()},
        [path for path, want in want_start.items() if start[path].tobytes() != want.tobytes()],
    )


def _one_step(program: Program, gradient: jax.stages.Compiled, init: InitConfig) -> tuple[Any, Any, Any]:
    batch = training_feed(program).step(0)
    state = initial_state(program, batch, init)
    grads, loss = gradient(state, program.counter(0), batch)
    values = {path: _bits(array) for path, array in state.items() if not path.startswith("optimizer/")}
    return jax.device_get((values, grads, loss))


def _bits(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0))


def _error(found: np.ndarray, wanted: np.ndarray, floor: float) -> float:
    difference, scale = _largest(found - wanted), max(_largest(wanted), floor)
    return difference / scale if scale else math.inf if difference else 0.0


def _refuse_if_too_large(needed: int, device: Any) -> None:
    capacity = (device.memory_stats() or {}).get("bytes_limit") or (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    if needed > capacity:
        raise UserError(
            f"check needs the whole model on one device: about {format_bytes(needed)}, of which there are "
            f"{format_bytes(capacity)}. A smaller model under the same layout shows the same faults. "
            "Try overrides such as model.layers=2 train.batch_size=8, or a smaller model.width."
        )
