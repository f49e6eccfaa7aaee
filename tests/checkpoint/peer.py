"""One of the two processes of test_processes.py. Prints what it saw, as JSON."""

import json
import sys
from pathlib import Path

import jax
import orbax.checkpoint.multihost  # noqa: F401  As a user's code may. It hides a private alias of that name.

jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    sys.argv[1],
    2,
    int(sys.argv[2]),
    coordinator_bind_address=sys.argv[1],
    cluster_detection_method="deactivate",
)

from jaxlayout.checkpoint.format.reader import Reader, open_checkpoint  # noqa: E402
from jaxlayout.checkpoint.format.writer import Writer  # noqa: E402
from jaxlayout.checkpoint.restore import restore  # noqa: E402
from jaxlayout.errors import UserError  # noqa: E402
from tests.checkpoint import states  # noqa: E402

root, seen = Path(sys.argv[3]), {"wrote": [], "read": []}
write, read = Writer.write_chunk, Reader.read_piece


def watch(method, log):
    def watched(self, path, position, *rest):
        if path == "params/embed.table":
            log.append(position[0])
        method(self, path, position, *rest)

    return watched


def failure(action):
    try:
        action()
    except UserError as error:
        return f"{type(error).__name__}: {error}"


def full_disk(*_):
    raise OSError(28, "No space left on device")


Writer.write_chunk, Reader.read_piece = watch(write, seen["wrote"]), watch(read, seen["read"])
wanted = states.targets(states.state())
restored = restore(open_checkpoint(states.save(root / "good", states.state())), wanted)
seen["sum"] = float(restored["params/blocks/0/kernel"].sum())
Writer.write_chunk, Reader.read_piece = full_disk if jax.process_index() else write, read
seen["full"] = failure(lambda: states.save(root / "full", states.state()))
seen["damaged"] = failure(lambda: restore(open_checkpoint(root / "damaged"), wanted))
print(json.dumps(seen))
