"""Data and trackers that observe a run, or disturb it at a chosen step."""

import multiprocessing
import time
from pathlib import Path

import jax
import numpy as np
from jax.experimental import io_callback

from jaxlayout.progress import progress
from tests.samples import regression

hooks = {}
"""For runs in this process: a step, or "eval", to what happens there."""
calls = []


class Items:
    def __init__(self, items, on_read):
        self._items, self._on_read = items, on_read

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        return self._on_read(index) or self._items[index]


def recorded(split, notes, **sizes):
    """Writes down which examples this process reads."""

    def note(index):
        with open(f"{notes}.{split}.{jax.process_index()}", "a") as file:
            file.write(f"{index}\n")

    return Items(regression.data(split, **sizes), note)


def spoilt_on_process_1(split, **sizes):
    def spoil(index):
        reads.append(index)
        return {"x": np.zeros(3)} if jax.process_index() == 1 and len(reads) > 50 else None

    reads = []
    return Items(regression.data(split, **sizes), spoil) if split == "train" else None


def longer_on_process_1(split, examples, **sizes):
    return regression.data(split, examples=examples + jax.process_index(), **sizes)


def numbered_by_process(split, **sizes):
    source = Items(regression.data(split, **sizes), lambda index: None)
    source.numbering = f"commit-{jax.process_index()}"
    return source if split == "train" else None


def hooked(split, **sizes):
    def on_read(index):
        if split == "eval" and index == 17:
            hooks.pop("eval", lambda: None)()

    return Items(regression.data(split, **sizes), on_read)


def failing(split, broken, after, process=0, **sizes):
    """Raises once in the `broken` split, on that process, after so many reads."""

    def read(index):
        reads.append(index)
        if split == broken and len(reads) == after and jax.process_index() == process:
            raise OSError("the source broke")

    reads = []
    return Items(regression.data(split, **sizes), read)


def breaks(split, after, process=0):
    return [data("failing"), f"+data.broken={split}", f"+data.after={after}", f"+data.process={process}"]


def streamed(split, breaks_at=None, without=None, by_process=False, **sizes):
    for number, item in enumerate(regression.data(split, **sizes)):
        if split == "train" and number == breaks_at:
            raise OSError("the stream broke")
        if number != (without if not by_process or jax.process_index() else None):
            yield item


def scaled(split, **sizes):
    items = regression.data(split, **sizes)
    return items and [item | {"y": item["y"] * hooks.get("scale", 1)} for item in items]


def slow_then_stuck(split, **sizes):
    """Process 1 works for 4 s, then compiles for 4 s, and later sleeps for good."""

    def read(index):
        reads.append(index)
        if jax.process_index() == 1 and len(reads) == 20:
            with progress("Tokenising", 40) as advance:
                for _ in range(40):
                    time.sleep(0.1)
                    advance(1)
            jax.jit(lambda: time.sleep(4)).lower()
        if jax.process_index() == 1 and len(reads) == 70:
            print("stuck now", flush=True)
            time.sleep(1000)

    reads = []
    return Items(regression.data(split, **sizes), read) if split == "train" else None


def schedule(kind):
    """A constant rate, which calls back into Python at each step."""

    def call(count):
        hooks.pop(f"count {count}", lambda: None)()
        return np.float32(0.1)

    def rate(count):
        if kind == "debug":
            jax.debug.callback(call, count)
            return 0.1
        return {"pure": jax.pure_callback, "io": io_callback}[kind](call, np.float32(0), count)

    return jax.jit(rate)


def calling_back(model, batch, *, keys, train):
    value, metrics = regression.loss(model, batch, keys=keys, train=train)
    if not train:
        jax.debug.callback(lambda _: hooks.pop("eval", lambda: None)(), value)
    return value, metrics


class Breaking:
    def __init__(self, at):
        self._at = at

    def log(self, values, step):
        if step == self._at:
            raise OSError("the tracker broke")


def after_a_pool(split, **sizes):
    """Leaving the `with` block sends SIGTERM to the forked worker."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, (1000,))
        time.sleep(0.1)
    return regression.data(split, **sizes)


def never_ready(split, **sizes):
    print("reading the data", flush=True)
    time.sleep(1000)


class Tracker:
    def __init__(self, run_dir, step, config, name="tracker"):
        calls.append(("made", name, run_dir, step, config["train"]["steps"]))

    def log(self, values, step):
        calls.append(("log", step, values))
        hooks.pop(step, lambda: None)()

    def close(self):
        calls.append(("close",))


class Pause:
    """Holds the run at a step until the file `run_dir.go` appears."""

    def __init__(self, run_dir, at):
        self._go, self._at = Path(f"{run_dir}.go"), at

    def log(self, values, step):
        if step == self._at:
            print("paused", flush=True)
            while not self._go.exists():
                time.sleep(0.02)


def pause(at):
    return f"+watch.trackers.pause={{_target_: {__name__}.Pause, at: {at}}}"


def data(name):
    return f"data._target_={__name__}.{name}"


def read(notes, split, process):
    return [int(line) for line in Path(f"{notes}.{split}.{process}").read_text().split()]
