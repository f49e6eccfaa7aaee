"""A whole run: check everything, find the state to start from, and train."""

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from jaxlayout.checkpoint import folder
from jaxlayout.checkpoint.writer import check_tree
from jaxlayout.cluster import joining
from jaxlayout.cluster.agreement import on_first, require_same, require_same_config
from jaxlayout.config.schema import Config
from jaxlayout.errors import UserError, printable
from jaxlayout.layout.mesh import build_mesh, format_mesh
from jaxlayout.layout.shardings import as_placed
from jaxlayout.run import identity, process_settings
from jaxlayout.run.checkpoints import Checkpoints
from jaxlayout.run.claim import Claim
from jaxlayout.run.evaluation import Evaluation
from jaxlayout.run.feed import Feed
from jaxlayout.run.loop import Loop, due
from jaxlayout.run.reporters import Profile
from jaxlayout.run.run_folder import RunFolder, default_run_dir
from jaxlayout.run.start import Start, find_start
from jaxlayout.run.stopping import Stop, Stopped
from jaxlayout.run.watchers import Watchers, check_watch, work_per_step
from jaxlayout.sizes import format_bytes
from jaxlayout.step.blueprint import Blueprint, require_nodes
from jaxlayout.step.placement import Arrangement, arrange
from jaxlayout.step.program import Program
from jaxlayout.step.tuning import is_cpu

PeakSeconds = Callable[[Program, jax.stages.Traced], float | None]
"""How long a traced step would take at the devices' peak FLOP/s, where that is known."""


def build_program(config: Config) -> Program:
    """Everything up to compiling. The mesh comes first, since importing a model may start JAX."""
    require_nodes(config)
    mesh = build_mesh(config.mesh)
    arrangement = arrange(Blueprint.of(config), dict(mesh.shape), config.layout, config.train)
    arrangement.review()
    return Program(arrangement, mesh)


def training_feed(program: Program) -> Feed:
    return Feed(
        program.blueprint.data.train, program.abstract_batch(), program.blueprint.task.model.vocab_size
    )


def train(config: Config, stop: Stop | None = None, peak_seconds: PeakSeconds = lambda *_: None) -> str:
    """Train as the config says, and return the run's folder. Raises `Stopped` if `stop` ends it early."""
    require_nodes(config)
    process_settings.run_steps_inline()
    joining.join(config)
    require_same_config(config)
    run, stop = RunFolder(on_first(lambda: config.run_dir or default_run_dir())), stop or Stop()
    check_watch(config.watch, run.path)
    claim = Claim(run.path)
    stop.tidy = claim.release
    try:
        claim.take(patience=config.distributed.timeout)
        on_first(run.refuse_if_foreign)
        with _explaining_memory():
            step = _train(config, build_program(config), run, claim, stop, peak_seconds)
    finally:
        claim.release()
    if stop.signal:
        _say(f"Stopped at step {step}. To go on, run the same command with run_dir={run.path}")
        raise Stopped(stop.signal)
    return str(run.path)


def _train(
    config: Config, program: Program, run: RunFolder, claim: Claim, stop: Stop, peak_seconds: PeakSeconds
) -> int:
    first = jax.process_index() == 0
    steps, feed, evaluation = config.train.steps, training_feed(program), Evaluation(program, stop.reached)
    require_same(
        {
            "the number of training examples": program.blueprint.data.train.examples,
            "the number of evaluation examples": evaluation.examples,
        },
        "Give every process the same data. Each takes its own share of it.",
    )
    check_tree(program.blueprint.state.tree(program.abstract_state))
    traced = program.trace_step()
    start, update = _start_and_compile(config, program, feed, run, traced)
    step = start.step
    was_due = start.resumed and evaluation.examples and (step == steps or due(step, config.train.eval_every))
    owed = was_due and on_first(lambda: run.lacks_evaluation(step))
    if start.resumed and step >= steps and not start.damaged and not owed:
        claim.use()
        on_first(lambda: _clear_up(run, start))
        on_first(lambda: folder.prune(run.path, run.keeps()))
        _say(f"{run.path} is at step {step} already. Raise train.steps to go on.")
        return step
    _say(_summary(program.arrangement))
    _say(f"{'Resuming' if start.resumed else 'Starting'} {run.path} at step {step}.")
    update = (update or program.compile(traced)) if step < steps else None
    if is_cpu(program.mesh):
        process_settings.keep_freed_memory()
    layout = as_placed(program.arrangement.layout, start.state)
    work = work_per_step(config, program.blueprint.task.fields, peak_seconds(program, traced))

    def begin() -> None:
        _clear_up(run, start)
        run.begin(config, layout, start.step, start.resumed, start.changes)
        watchers.open(start.step, start.resumed)

    with (
        Watchers(config, run, work) as watchers,
        contextlib.closing(
            Checkpoints(
                program.arrangement,
                run.path,
                identity.describe(config, program.blueprint),
                config.checkpoint.keep,
            )
        ) as checkpoints,
        contextlib.closing(Profile(config.watch.profile, run.path, step)) as profile,
    ):
        if first:
            watchers.make_trackers(step)
        if stop.reached():
            return step
        claim.use()
        on_first(begin)
        loop = Loop(config, program, feed, evaluation, checkpoints, watchers, stop)
        if owed:
            loop.complete_evaluation(start.state, step)
        if update and not stop.signal:
            step = loop.train(update, start.state, step, profile)
        elif not start.resumed:
            loop.evaluate_and_save(start.state, step)
        checkpoints.vouch()
    _say(f"Saved step {step} in {run.path}.")
    return step


def _start_and_compile(
    config: Config, program: Program, feed: Feed, run: RunFolder, traced: jax.stages.Traced
) -> tuple[Start, jax.stages.Compiled | None]:
    """One CPU process compiles the step beside a new state's initialiser.

    Not elsewhere: a GPU's compiler times kernels on the device, and peers should compile in one order.
    """
    compiling: list[Future[jax.stages.Compiled]] = []

    def initialising() -> None:
        if is_cpu(program.mesh) and jax.process_count() == 1 and config.train.steps:
            compiling.append(pool.submit(program.compile, traced))

    with ThreadPoolExecutor(1, thread_name_prefix="jaxlayout-compile") as pool:
        start = find_start(config, program, feed, run.path, initialising)
    return start, compiling[0].result() if compiling else None


def _clear_up(run: RunFolder, start: Start) -> None:
    """Finishes what a kill cut short."""
    for path in start.damaged:
        folder.set_aside(path)
    if run.has_begun or start.resumed:
        folder.clear_unfinished(run.path)


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        text = str(error)
        if not text.startswith(("RESOURCE_EXHAUSTED", "INTERNAL")) or "out of memory" not in text.lower():
            raise
        raise UserError(
            f"A device ran out of memory: {text.splitlines()[0]}\n"
            "`jaxlayout plan` with the same arguments and --compile shows what a device holds, and with "
            "--search looks for a layout that fits. train.accumulate and layout.remat shrink a step."
        ) from error


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(printable(text), flush=True)


def _summary(arrangement: Arrangement) -> str:
    layout, source = arrangement.layout, arrangement.blueprint.data.source
    count = sum(math.prod(array.shape) for array in layout.arrays.values() if array.group == "params")
    axes = format_mesh(layout.mesh) or "one device"
    held = format_bytes(sum(layout.bytes_per_device().values()))
    lines = [f"{count:,} parameters on {axes}, with {held} of state a device."]
    if type(source).__module__.startswith("jaxlayout.") and getattr(source, "summary", None):
        lines.append(source.summary)
    return "\n".join(lines)
