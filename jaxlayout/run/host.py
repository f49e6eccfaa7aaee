"""Where a process's defaults for running on CPU are slow."""

import ctypes
import platform

import jax

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX = -1, -2, -4


def run_steps_inline() -> None:
    """glibc keeps a freed block of over 64 MiB for the main thread alone. No effect once JAX has started."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def keep_freed_memory() -> None:
    """glibc returns a step's temporaries to the kernel, and faulting them in again is a quarter of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for setting, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1), (_TOP_PAD, 64 << 20)):
            mallopt(setting, value)
