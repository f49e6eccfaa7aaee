"""One live run to a folder. The lock is the kernel's, so it ends with the process that holds it."""

import contextlib
import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from jaxlayout.checkpoint import storage
from jaxlayout.checkpoint.storage import PathLike
from jaxlayout.cluster.agreement import Peers, on_first
from jaxlayout.errors import UserError, log

_LOCK = ".jaxlayout.lock"


@contextlib.contextmanager
def writing(run_dir: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {run_dir}: {error}. Check the free space and the permissions there, "
            "or choose another run_dir."
        ) from None


def refuse_if_live(run_dir: PathLike) -> None:
    """Changes nothing, and any number of processes may ask at once."""
    if storage.is_local(run_dir):
        with contextlib.suppress(OSError), open(storage.absolute(run_dir) / _LOCK) as file:
            _lock(file.fileno(), fcntl.LOCK_SH, run_dir)


class Claim:
    """Releasing it takes away whatever it made, so a refused run leaves the disk as it was."""

    def __init__(self, run_dir: Path) -> None:
        self._path = storage.absolute(run_dir)
        self._made: list[Path] = []
        self._descriptors: list[int] = []
        self._owns_file = False

    def take(self, patience: float) -> None:
        """Every process calls this. Process 0 locks the folder, and the others check that they see it."""
        probe = self._path / on_first(self._take)

        def look() -> None:
            deadline = time.monotonic() + patience  # A network file system shows a new file late.
            while not probe.exists():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{self._path} here is not the folder that process 0 writes to. Every process saves "
                        "a part of each checkpoint, so put run_dir on a file system that all of them share."
                    )
                time.sleep(0.1)

        try:
            Peers().together(look)
        finally:
            on_first(lambda: probe.unlink(missing_ok=True))

    def use(self) -> None:
        """The run goes ahead, so the lock file that a killed one left is this one's to remove."""
        self._owns_file = True

    def release(self) -> None:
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

    def _take(self) -> str:
        name = f".probe-{uuid.uuid4().hex}"
        with writing(self._path):
            if storage.is_local(self._path):
                self._made = list(takewhile(lambda p: not p.exists(), (self._path, *self._path.parents)))
                self._path.mkdir(parents=True, exist_ok=True)
                self._lock_folder()
            else:
                log.warning(f"A lock needs a local disk, so nothing keeps a second run out of {self._path}.")
            checkpoints = self._path / "checkpoints"
            for folder in [checkpoints] * checkpoints.exists() + [self._path]:
                try:
                    (folder / name).write_text(name)
                except OSError:
                    with contextlib.suppress(OSError):
                        (folder / name).unlink()
                    raise
                if folder == checkpoints:
                    (folder / name).unlink()
        return name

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
