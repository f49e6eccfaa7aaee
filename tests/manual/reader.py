"""A reader, who types the manual's commands in the working directory. `WAYS` says how each kind is run."""

import collections
import contextlib
import os
import re
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import yaml

from jaxlayout.cli.main import main
from tests.cluster.launch import PATIENCE, Job, free_port
from tests.manual import stand_ins
from tests.runs import ROOT

_BRIEF = ["train.batch_size=8", "train.eval_batches=1", "optimizer=sgd"]
_GPT = [*_BRIEF, "model.layers=1", "model.width=32", "model.heads=2", "data.length=8"]
_HUB = [*_BRIEF, "model.name=hub-model", "data.length=96", "mesh.simulate=1"]
SMALL = {"quickstart": _GPT, "job.yaml": _GPT, "finetune": _HUB, "chat": _HUB, "run.yaml": []}
"""Overrides by recipe. Each `train` of one of these also takes just two steps."""
_SHALLOW = ["model.layers=2", "model.width=256", "model.mlp_width=256", "model.vocab_size=256"]
_SHALLOW += ["model.heads=8", "data.length=64"]


class Reader:
    def __init__(self, buckets=None):
        self._buckets, self._steps = buckets or {}, collections.Counter()

    def type(self, command):
        way_of(command)(self, self._relocated(command))

    def _relocated(self, text):
        for theirs, ours in (self._buckets | {"=/shared/": "=shared/"}).items():
            text = text.replace(theirs, ours)
        return text

    def _overrides(self, words):
        keys = dict(word.split("=", 1) for word in words if "=" in word)
        if keys.get("+recipe") not in SMALL or "plan" in words:
            return []
        if "train" not in words:
            return SMALL[keys["+recipe"]]
        self._steps[folder := keys.get("run_dir")] += 2
        unevaluated = ["train.eval_batches=0"] * (SMALL[keys["+recipe"]] is _GPT)  # One program fewer.
        return [*SMALL[keys["+recipe"]], *unevaluated, f"train.steps={self._steps[folder]}"]

    def jaxlayout(self, command):
        """In this process, on its eight devices."""
        words = shlex.split(re.sub(r"^\S*python -m jaxlayout[. ]|^jaxlayout ", "", command))
        words += self._overrides(words)
        if {"--search", "--compile"} & set(words):
            # Few devices, and GPUs: a TPU's name would start its compiler, which tests/plan/ does offline.
            words[words.index("--hardware") + 1] = "h100-2" if "--search" in words else "h100-8"
            words[1:1] = _SHALLOW if "+recipe=llama-70b" in words else _GPT
        for name, make in stand_ins.INPUTS.items():
            if any(word.rpartition("=")[2] == name for word in words) and not Path(name).exists():
                make(Path(name))
        assert main(words) == 0, command

    def shell(self, command, **programs):
        """In bash, with a free port."""
        port = str(free_port())
        small = stand_ins.jaxlayout_with(self._overrides(["train", *shlex.split(command)]))
        # `wait` alone hides a job's status, so each failure leaves a file.
        folder = stand_ins.install("bin", jaxlayout=f"({small}) || {{ touch failed; exit 1; }}", **programs)
        status, output = bash(command.replace(":8476", f":{port}"), folder, PORT=port)
        assert status == 0 and not Path("failed").exists(), output

    def sbatch(self, command):
        """There is no Slurm here, so the script runs under a stand-in for `srun`."""
        script = re.sub(r"^sbatch (--\S+ )*", f"bash {shlex.quote(str(ROOT))}/", command)
        self.shell(script, srun=stand_ins.SRUN)

    def kubectl_apply(self, command):
        """There is no cluster here, so two of the Job's containers run as processes on loopback."""
        _, job = yaml.safe_load_all(self._relocated((ROOT / command.split()[-1]).read_text()))
        (container,) = job["spec"]["template"]["spec"]["containers"]
        line = " ".join([*container["command"], *container["args"], "mesh.simulate=1"])
        line = re.sub(r"coordinator=\S+", f"coordinator=127.0.0.1:{free_port()}", line)
        line = re.sub(r"processes=\d+", "processes=2", line)
        small = self._overrides(line.split())
        with Job(Path.cwd()) as pods:
            for index in "01":
                pods.start("-m", *line.replace("$(JOB_COMPLETION_INDEX)", index).split(), *small)
            pods.expect(0, 0)

    def kubectl_secret(self, command):
        """It needs a cluster. The manifest must name that Secret."""
        name = shlex.split(command)[4]
        assert f"secretRef: {{name: {name}}}" in (ROOT / "examples/launch/kubernetes.yaml").read_text()

    def gcloud(self, command):
        """It needs a cloud, so what it would send to the hosts runs here, as one that joins no others."""
        words = shlex.split(command)
        self.jaxlayout(words[words.index("--command") + 1] + " distributed.cluster=null")

    def installation(self, command):
        """.ci/run installs the checkout and its wheel, and runs pytest. The extras must exist."""
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        for named in re.findall(r"(?:\.|jaxlayout)\[(.*?)\]", command):
            assert set(named.split(",")) <= extras.keys(), command

    def benchmark(self, command):
        """Too long to run. One test takes them all as far as their arguments, in benchmarks.py."""


WAYS = {
    r"(\S*python -m )?jaxlayout[. ]": Reader.jaxlayout,
    r"for \w+ in ": Reader.shell,
    r"sbatch ": Reader.sbatch,
    r"kubectl apply -f ": Reader.kubectl_apply,
    r"kubectl create secret generic ": Reader.kubectl_secret,
    r"gcloud .* --command ": Reader.gcloud,
    r"python3 -m venv |\S*pip install |(unshare -rn )?\S*python -m pytest\b": Reader.installation,
    r"(\w+=\S+ |unshare -r?n )*python (-m benchmarks\b|benchmarks/)": Reader.benchmark,
}


def way_of(command):
    way = next((way for pattern, way in WAYS.items() if re.match(pattern, command)), None)
    assert way, f"No test runs `{command}`. Give it a way in {__file__}."
    return way


def needs_bucket(command):
    way = way_of(command)
    return way is Reader.kubectl_apply or (way is not Reader.benchmark and re.search("(s3|gs)://", command))


def bash(script, programs, **variables):
    """Its status and output. Whatever it started ends with it."""
    paths = {"PATH": programs, "PYTHONPATH": str(ROOT)}
    variables |= {
        name: os.pathsep.join(filter(None, [path, os.getenv(name)])) for name, path in paths.items()
    }
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    with subprocess.Popen(["bash", "-c", script], env=os.environ | variables, **options) as shell:
        try:
            output, _ = shell.communicate(timeout=PATIENCE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return shell.returncode, output
