"""One live run to a folder. The lock is the kernel's, so it ends with the process that holds it."""

import contextlib
import fcntl
import os
import threading
import time
import uuid
from itertools import takewhile
from pathlib import Path

from jaxlayout.checkpoint import filesystem
from jaxlayout.checkpoint.filesystem import PathLike
from jaxlayout.checkpoint.save import rehearse
from jaxlayout.cluster.agreement import Peers, on_first
from jaxlayout.errors import UserError, log

_LOCK = ".jaxlayout.lock"
_PROBE = ".jaxlayout-probe"


def refuse_if_live(run_dir: PathLike) -> None:
    """Changes nothing, and any number of processes may ask at once."""
    if filesystem.is_local(run_dir):
        with contextlib.suppress(OSError), open(filesystem.absolute(run_dir) / _LOCK) as file:
            _lock(file.fileno(), fcntl.LOCK_SH, run_dir)


class Claim:
    """Releasing it takes away whatever it made, so a refused run leaves the disk as it was."""

    def __init__(self, run_dir: Path) -> None:
        self._path = filesystem.absolute(run_dir)
        self._made: list[Path] = []
        self._descriptors: list[int] = []
        self._owns_file = False
        self._probes: list[Path] = []
        self._probing = threading.Lock()

    def take(self, patience: float) -> None:
        """Every process calls this. Process 0 locks the folder, and all try what the run will do there."""

        def look() -> None:
            deadline = time.monotonic() + patience  # A network file system shows a new file late.
            while not token.exists():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{self._path} here is not the folder that process 0 writes to. Every process saves "
                        "a part of each checkpoint, so put run_dir on a file system that all of them share."
                    )
                time.sleep(0.1)

        with self._probing:
            try:
                token, trial = (self._path / name for name in on_first(self._take))
                Peers().together(look)
                rehearse(trial)
            except BaseException:
                with contextlib.suppress(UserError):
                    self._clear_probes()
                raise
            on_first(self._clear_probes)

    def use(self) -> None:
        """The run goes ahead, so the lock file that a killed one left is this one's to remove."""
        self._owns_file = True

    def release(self) -> None:
        if self._probing.acquire(timeout=2):  # A signal's thread may call this in the middle of `take`.
            self._probing.release()
        with contextlib.suppress(OSError, IndexError):
            descriptor = self._descriptors.pop()
            try:
                if self._owns_file:
                    (self._path / _LOCK).unlink()
            finally:
                os.close(descriptor)
        with contextlib.suppress(OSError):
            for folder in self._made:
                os.rmdir(folder)  # Fails, as it should, once the run has written anything.

    def _take(self) -> list[str]:
        """The names of a file for the other processes to find, and of a checkpoint to try."""
        token = f"{_PROBE}/{uuid.uuid4().hex}"
        with filesystem.writing(self._path):
            if filesystem.is_local(self._path):
                self._made = list(takewhile(lambda p: not p.exists(), (self._path, *self._path.parents)))
                self._path.mkdir(parents=True, exist_ok=True)
                self._lock_folder()
            else:
                log.warning(f"A lock needs a local disk, so nothing keeps a second run out of {self._path}.")
            # The checkpoints may lie on another disk.
            saves = f"checkpoints/{_PROBE}" if (self._path / "checkpoints").exists() else _PROBE
            self._probes = [self._path / _PROBE, self._path / saves]
            self._clear_probes()
            (self._path / _PROBE).mkdir(parents=True)
            filesystem.replace_file(self._path / token, "")
            if filesystem.is_local(self._path):
                filesystem.write_through(self._path / token, "a", "\n")
        return [token, f"{saves}/0"]

    def _clear_probes(self) -> None:
        with filesystem.writing(self._path):
            for probe in self._probes:
                if probe.exists():
                    filesystem.delete(probe)

    def _lock_folder(self) -> None:
        file = self._path / _LOCK
        self._owns_file = not file.exists()
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor, fcntl.LOCK_EX, self._path)
        except UserError:
            os.close(descriptor)
            raise
        except OSError as error:
            log.warning(f"Cannot lock {self._path} ({error.strerror}), so nothing keeps a second run out.")
        if not os.fstat(descriptor).st_nlink:  # Its holder removed it while this process waited.
            os.close(descriptor)
            return self._lock_folder()
        return self._descriptors.append(descriptor)


def _lock(descriptor: int, kind: int, run_dir: PathLike) -> None:
    for _ in range(10):  # Another process may only be looking, or on its way out.
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return
        time.sleep(0.05)
    raise UserError(f"Another run is using {run_dir}. Wait for it, stop it, or choose another run_dir.")
