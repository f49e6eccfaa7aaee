"""Compares wanted arrays with stored ones, from metadata alone, and lists everything that does not fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlayout.checkpoint.stored import Stored
from jaxlayout.errors import UserError, listed

_MOST_LINES = 40


def check_targets(stored: Stored, targets: Mapping[str, Any], sources: Mapping[str, str]) -> None:
    refuse_any(f"The checkpoint {stored.path} does not fit this run.", find_misfits(stored, targets, sources))


def find_misfits(
    stored: Stored, targets: Mapping[str, Any], sources: Mapping[str, str]
) -> dict[str, list[str]]:
    import jax

    missing, shapes, dtypes, narrowed = [], [], [], []
    for path, source in sources.items():
        array, target = stored.arrays.get(source), targets[path]
        if array is None:
            missing.append(path)
        elif array.shape != tuple(target.shape):
            shapes.append(f"{path}: stored {array.shape}, wanted {tuple(target.shape)}")
        elif array.dtype != str(target.dtype):
            dtypes.append(f"{path}: stored {array.dtype}, wanted {target.dtype}")
        elif jax.dtypes.canonicalize_dtype(array.data_dtype) != array.data_dtype:
            narrowed.append(f"{path}: {array.dtype}")
    return {
        "Not in the checkpoint": missing,
        "Of another shape": shapes,
        "Of another dtype (`jaxlayout reshard --dtype` casts floating arrays)": dtypes,
        "Too wide for JAX (set JAX_ENABLE_X64=1)": narrowed,
    }


def refuse_any(headline: str, problems: Mapping[str, Sequence[str]]) -> None:
    lines = [f"{title}:\n{listed(entries, _MOST_LINES)}" for title, entries in problems.items() if entries]
    if lines:
        raise UserError("\n".join([headline, *lines]))
