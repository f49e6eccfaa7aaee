"""JAX's persistent compilation cache, so that a resume or a second try starts without compiling."""

import os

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
