"""A trained model back from its checkpoint, to call or to evaluate. All code comes from the recipe."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.adapters.interface import Arrays
from jaxlayout.checkpoint.format.reader import Stored
from jaxlayout.checkpoint.restore import find_misfits, refuse_any, restore
from jaxlayout.cluster import joining
from jaxlayout.cluster.agreement import require_same_config
from jaxlayout.config.compose import load_config
from jaxlayout.config.schema import Config
from jaxlayout.errors import UserError, listed, log
from jaxlayout.run import identity
from jaxlayout.run.driver import build_program
from jaxlayout.run.evaluation import Evaluation
from jaxlayout.run.start import opened, root_keys
from jaxlayout.run.watchers import Line, metrics_line
from jaxlayout.step.program import Program
from jaxlayout.step.state import keys_after
from jaxlayout.store import PathLike
from jaxlayout.trace.graph import executed, read

_SHAPE_THE_MODEL = ("model.", "optimizer._target_", "train.lora", "train.compute_dtype", "train.keep_dtype")
_TAKE_A_MEMBER = "Take one model out of it with `jaxlayout reshard SRC DST --member I`"


def load(checkpoint: PathLike, recipe: str | Path | None, overrides: Sequence[str] = ()) -> Any:
    """The trained model as the loss is given it for evaluation, in the shards of the recipe's layout."""
    return load_model(checkpoint, load_config(recipe, overrides))


def load_model(checkpoint: PathLike, config: Config) -> Any:
    if config.train.ensemble.size:
        raise UserError(
            f"The recipe trains an ensemble, which is not one model. {_TAKE_A_MEMBER}, "
            "and load that with train.ensemble=null."
        )
    program, state, step = _restored(checkpoint, config)
    keys = jax.jit(keys_after)({path: a for path, a in state.items() if path.startswith("prng/")}, step)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        arrays = program.compile_weights(state, donate=True)(state, program.counter(0))
    return program.blueprint.task.model.adapter.assemble(arrays, keys)


def evaluate(checkpoint: PathLike, config: Config) -> Line:
    """The step and its evaluation, as a run's metrics would have them."""
    program, state, step = _restored(checkpoint, config)
    evaluation = Evaluation(program)
    evaluation.require_data("There is nothing to evaluate")
    return metrics_line(step, evaluation(state, program.counter(step)))


def _restored(checkpoint: PathLike, config: Config) -> tuple[Program, Arrays, int]:
    """Only that part of the state is read which the evaluated model is made from."""
    joining.join(config.distributed, config.mesh.simulate)
    require_same_config(config)
    stored = opened(checkpoint)
    if stored.layout and stored.layout.ensemble and not config.train.ensemble.size:
        raise UserError(f"{stored.path} holds an ensemble. {_TAKE_A_MEMBER}, or give the run's own recipe.")
    program = build_program(config)
    wanted = {path: program.abstract_state[path] for path in _needed(program)}
    targets = {path: _as_stored(target, stored, path) for path, target in wanted.items()}
    extra = [
        path
        for path in stored.arrays
        if path not in program.abstract_state and not path.startswith(("optimizer/", "prng/"))
    ]
    refuse_any(
        f"The checkpoint {stored.path} does not fit the recipe. Give the recipe and the overrides that "
        "it was trained with, which the run folder's config.yaml holds.",
        find_misfits(stored, targets, {path: path for path in targets}) | {"Not in the recipe": extra},
    )
    if stored.run and "batch_size" in stored.run:
        changes = identity.other_changes(stored.run, identity.describe(config, program.blueprint))
        if changes := [change for change in changes if change.startswith(_SHAPE_THE_MODEL)]:
            log.warning(f"The recipe differs from the one that trained {stored.path}:\n{listed(changes)}")
    state = restore(stored, targets)
    state |= {path: state[path].astype(t.dtype) for path, t in wanted.items() if state[path].dtype != t.dtype}
    return program, state | root_keys(program), stored.step or 0


def _as_stored(target: jax.ShapeDtypeStruct, stored: Stored, path: str) -> jax.ShapeDtypeStruct:
    """What `reshard --dtype` narrowed is read as it is, since widening it again loses nothing."""
    dtype = stored.arrays[path].dtype if path in stored.arrays else None
    narrowed = dtype in ("bfloat16", "float16") and target.dtype == jnp.float32
    return target.update(dtype=dtype) if narrowed else target


def _needed(program: Program) -> list[str]:
    kinds = program.blueprint.state
    shapes = {
        path: jax.ShapeDtypeStruct(array.shape[len(kinds.members) :], array.dtype)
        for path, array in sorted(program.abstract_state.items())
    }
    with program.blueprint.task.switches():
        graph = executed(read(jax.make_jaxpr(kinds.evaluated)(shapes)))
    used = {*graph.outputs, *(value for op in graph.ops for value in op.inputs)}
    return [path for path, value in zip(shapes, graph.inputs, strict=True) if value in used]
