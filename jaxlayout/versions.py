"""The tested releases of the JAX libraries, and what to say when the installed ones do not fit together."""

import contextlib
import shlex
import sys
import traceback
from collections.abc import Iterator

from jaxlayout.errors import UserError

WINDOW = {
    "jax": ">=0.10.2,<=0.12.1",
    "flax": ">=0.12.7,<=0.12.12",
    "optax": ">=0.2.8,<=0.2.9",
    "orbax-checkpoint": ">=0.12.4,<=0.12.13",
    "equinox": ">=0.13.6,<=0.13.8",
}
"""As in pyproject.toml."""

# A module that must import in any sound environment, and the package that brings it.
_PACKAGES = {
    "jax": "jax",
    "flax": "flax",
    "flax.linen": "flax",
    "flax.nnx": "flax",
    "optax": "optax",
    "orbax.checkpoint": "orbax-checkpoint",
    "equinox": "equinox",
}
# An accelerator's plugin must move with JAX, which its extra sees to.
_JAX_EXTRAS = {"jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda13", "libtpu": "tpu"}


class BrokenInstall(UserError, ImportError):
    """One of the libraries cannot be imported beside the others."""


@contextlib.contextmanager
def explaining_imports() -> Iterator[None]:
    """Rewords a failure inside a library's own import. It costs nothing until then, and lets others pass."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        importing = [f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>"]
        failed = [_PACKAGES[module] for module in importing if module in _PACKAGES]
        # A bad JAX_* variable stops JAX's import too, and is no matter of versions.
        if not failed or (failed[-1] == "jax" and isinstance(error, ValueError)):
            raise
        raise BrokenInstall(_message(failed[-1], error)) from error


def _message(package: str, error: Exception) -> str:
    from importlib import metadata

    found = {name: d for name in (*WINDOW, "jaxlib", *_JAX_EXTRAS) for d in metadata.distributions(name=name)}
    pair = ("jax", "jaxlib") if package == "jax" else (package, "jax")
    first, second = (f"{n} {metadata.version(n) if n in found else '(not installed)'}" for n in pair)
    extras = ",".join(extra for plugin, extra in _JAX_EXTRAS.items() if plugin in found)
    wanted = [
        (f"jax[{extras}]" if name == "jax" and extras else name) + window
        for name, window in WINDOW.items()
        if name in found
    ]
    # An environment that uv made has no pip.
    by_uv = "jax" in found and (found["jax"].read_text("INSTALLER") or "").strip() == "uv"
    python = shlex.quote(sys.executable)
    install = f"uv pip install --python {python}" if by_uv else f"{python} -m pip install"
    cause = str(error).strip().partition("\n")[0]
    return (
        f"{first} cannot be imported beside {second} ({type(error).__name__}: {cause}).\n"
        f"This installs releases that jaxlayout is tested with:\n  {install} --upgrade {shlex.join(wanted)}"
    )
