"""A whole run: check everything, find the state to start from, and train."""

import contextlib
import math

from jaxlayout.checkpoint import folder
from jaxlayout.checkpoint.save import Saver
from jaxlayout.config.schema import Config
from jaxlayout.layout.mesh import build_mesh
from jaxlayout.layout.record import format_bytes
from jaxlayout.layout.shardings import as_placed
from jaxlayout.training.arrangement import Arrangement, arrange
from jaxlayout.training.blueprint import Blueprint, require_nodes
from jaxlayout.training.evaluation import Evaluation
from jaxlayout.training.feed import Feed
from jaxlayout.training.loop import Loop
from jaxlayout.training.program import Program
from jaxlayout.training.progress import Progress
from jaxlayout.training.run_folder import RunFolder, default_run_dir
from jaxlayout.training.start import find_start


def build_program(config: Config) -> Program:
    """Everything up to compiling. The mesh comes first, since importing a model may start JAX."""
    require_nodes(config)
    mesh = build_mesh(config.mesh)
    arrangement = arrange(Blueprint(config), dict(mesh.shape))
    arrangement.review()
    return Program(arrangement, mesh)


def training_feed(program: Program) -> Feed:
    return Feed(program.blueprint.batches, program.abstract_batch(), program.blueprint.model.vocab_size)


def train(config: Config) -> str:
    """Train as the config says, and return the run's folder."""
    program = build_program(config)
    run, steps = RunFolder(config.run_dir or default_run_dir()), config.train.steps
    feed, evaluation = training_feed(program), Evaluation(program)
    traced = program.trace_step()
    start = find_start(program, feed, run.path)
    if start.resumed and start.step >= steps and not start.damaged:
        print(f"{run.path} is at step {start.step} already. Raise train.steps to go on.")
        return str(run.path)
    print(_summary(program.arrangement), flush=True)
    print(f"{'Resuming' if start.resumed else 'Starting'} {run.path} at step {start.step}.", flush=True)
    update = program.compile(traced) if start.step < steps else None

    for path in start.damaged:
        folder.set_aside(path)
    folder.clear_unfinished(run.path)
    layout = as_placed(program.arrangement.layout, start.state)
    run.begin(config, layout, start.step, start.resumed, start.changes)
    progress = Progress(start.step, steps, config.train.batch_size)
    with contextlib.closing(Saver()) as saver, contextlib.closing(progress):
        loop = Loop(program, feed, evaluation, run, saver, progress)
        if update:
            loop.train(update, start.state, start.step)
        elif not start.resumed:
            loop.evaluate_and_save(start.state, start.step)
    print(f"Saved step {max(start.step, steps)} in {run.path}.")
    return str(run.path)


def _summary(arrangement: Arrangement) -> str:
    layout, source = arrangement.layout, arrangement.blueprint.source
    count = sum(math.prod(array.shape) for array in layout.arrays.values() if array.group == "params")
    axes = " x ".join(f"{axis}={size}" for axis, size in layout.mesh.items() if size > 1) or "one device"
    held = format_bytes(sum(layout.bytes_per_device().values()))
    lines = [f"{count:,} parameters on {axes}, with {held} of state a device."]
    if type(source).__module__.startswith("jaxlayout.") and getattr(source, "summary", None):
        lines.append(source.summary)
    return "\n".join(lines)
