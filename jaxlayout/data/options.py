"""Checks on the settings that the built-in sources share."""

from numbers import Integral, Real
from typing import Any

from jaxlayout.errors import UserError


def check_split(split: Any) -> None:
    if split not in ("train", "eval"):
        raise UserError(f"A data source's split is 'train' or 'eval', not {split!r}.")


def check_count(key: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UserError(
            f"data.{key} must be a whole number of at least {least}, not {value!r}.{_null(value)}"
        )


def check_fraction(value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise UserError(
            f"data.eval_fraction must be at least 0 and below 1, not {value!r}. "
            "0.1 holds out a tenth, and 0 turns evaluation off."
        )


def check_switch(key: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise UserError(f"data.{key} must be true or false, not {value!r}.")


def check_name(key: str, value: Any) -> None:
    if not isinstance(value, str) or not value:
        raise UserError(f"data.{key} must be a name, not {value!r}. Put it in quotes if YAML misreads it.")


def _null(value: Any) -> str:
    return " YAML spells None as null." if value == "None" else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
