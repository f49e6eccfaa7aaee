"""Where a process's defaults are slow: compiling anew at each start, and memory on CPU."""

import ctypes
import os
import platform

import jax

from jaxlayout.data.cache import cache_folder

_MAX_BYTES = 2 << 30


def keep_compiled_programs() -> None:
    """A folder that the user has given JAX, and its settings, are left as they are."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    folder = cache_folder() / "compiled"
    if os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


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
