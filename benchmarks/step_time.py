"""Seconds a step, loop included: whole runs of jaxlayout, in turn with the hand-written loop."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.cases import GPT, LLAMA, MLP
from benchmarks.sides import Row, interleave, seconds_until

CASES = {"a small user model": (MLP, 30), "GPT": (GPT, 15), "Llama": (LLAMA, 3)}


def measure(options):
    for devices, where in ((1, "one device"), (8, "FSDP on 8")):
        _, output = seconds_until([sys.executable, "-m", __name__, str(devices), str(options.rounds), *CASES])
        for name, times in json.loads(output.splitlines()[-1]).items():
            yield Row(
                f"Step time, {name}, {where}", "Hand-written JAX", times["ours"], times["by hand"], 1.02
            )


def compare(case, steps, devices, rounds, scratch):
    from benchmarks import by_hand
    from jaxlayout.config.compose import load_config
    from jaxlayout.training.run import train

    def ours():
        # The line after the first `steps` is in the steady state at both of its ends.
        timing = [f"train.steps={2 * steps + 1}", f"train.log_every={steps}"]
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            train(load_config(overrides=[*case.overrides(), "mesh=fsdp", *timing, f"run_dir={folder}"]))
            return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[2])["seconds_per_step"]

    run = by_hand.prepare(case, devices)

    def theirs():
        run(2)
        return run(steps)

    return interleave({"ours": ours, "by hand": theirs}, rounds)


if __name__ == "__main__":
    import jax

    devices, rounds = map(int, sys.argv[1:3])
    with tempfile.TemporaryDirectory() as scratch:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", devices)
        jax.config.update("jax_compilation_cache_dir", scratch)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        print(json.dumps({name: compare(*CASES[name], devices, rounds, scratch) for name in sys.argv[3:]}))
