"""Planning in this process, and running a command with no network."""

import contextlib
import functools
import io
import json
import shutil
import subprocess
from pathlib import Path

from jaxlayout.cli.main import main

STACK = f"+recipe={Path(__file__).parent / 'stack.yaml'}"


def output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert main(["plan", *map(str, arguments)]) == 0
    return stdout.getvalue()


def plan(*arguments):
    return json.loads(output(*arguments, "--json"))


def hardware_file(folder, **keys):
    keys = {
        "devices": 8,
        "memory_gib": 1,
        "flops": 1e12,
        "memory_bandwidth": 1e15,
        "link_bandwidth": 1e10,
    } | keys
    file = folder / "rack.yaml"
    file.write_text("\n".join(f"{key}: {value}" for key, value in keys.items()))
    return file


@functools.cache
def without_network():
    """What to put before a command, or nothing where this machine cannot take the network away."""
    works = (
        shutil.which("unshare")
        and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    )
    return ["unshare", "-n"] if works else []
