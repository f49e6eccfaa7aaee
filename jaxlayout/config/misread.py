"""Values that are read as something other than what their writer most likely meant.

They keep the reading that they have, since a recipe may rely on it, and get a warning.
"""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxlayout.errors import UserError, log

_TEXT_KEYS = ("run_dir", "init.checkpoint", "init.weights")
_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?(\.?\d[\d_.,' ]*([eE][-+]?\d+)?|0[xob][\da-f]+|\.?inf|\.?nan)", re.I
)
_GROUPED = re.compile(r"[-+]?\d{1,3}(_\d{3})+")
_TRUTHS = {"true": "true", "yes": "true", "on": "true", "false": "false", "no": "false", "off": "false"}


def _warn(message: str) -> None:
    log.warning(message, extra={"once": True})  # A config is read, and its nodes bound, more than once.


def check_file(content: bytes, file: Path) -> None:
    def visit(node: yaml.Node, key: str) -> None:
        if isinstance(node, yaml.MappingNode):
            for (name, value), (after, empty) in zip(node.value, node.value[1:], strict=False):
                if node.flow_style and empty.value == "" and _cut_at_comma(value, after):
                    text = f"{value.value},{after.value}"
                    raise UserError(f"{_place(file, value)}{key}{name.value} is {text}. {comma_advice(text)}")
            for name, value in node.value:
                visit(name, f"a key of {key or 'the config.'}")
                visit(value, f"{key}{name.value}.")
        elif isinstance(node, yaml.SequenceNode):
            for index, (before, item) in enumerate(zip([None, *node.value], node.value, strict=False)):
                if before and _cut_at_comma(before, item) and re.match(r"0\d", item.value):
                    text = f"{before.value},{item.value}"
                    _warn(f"{_place(file, item)}{key[:-1]} has {text}, read as two. {comma_advice(text)}")
                visit(item, f"{key}{index}.")
        elif node.tag.endswith((":int", ":float")):
            value = yaml.constructor.SafeConstructor().construct_object(node)
            check_number(node.value, value, key[:-1], _place(file, node))

    if root := yaml.compose(content, Loader=yaml.SafeLoader):
        visit(root, "")


def _place(file: Path, node: yaml.Node) -> str:
    return f"{file}, line {node.start_mark.line + 1}: "


def _cut_at_comma(first: yaml.Node, second: yaml.Node) -> bool:
    touching = first.end_mark.index + 1 == second.start_mark.index
    return touching and bool(re.fullmatch(r"[-+]?\d+,\d[\d.eE+-]*", f"{first.value},{second.value}"))


def comma_advice(text: str) -> str:
    whole = f", or {text.replace(',', '')}" if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) else ""
    fraction = text.replace(",", ".") if text.count(",") == 1 else "a point for a fraction"
    return f"A number has no comma: type {fraction}{whole}."


def check_number(text: str, value: float, key: str, place: str = "") -> None:
    """`text` was typed without quotes, and read as `value`."""
    digits = text.replace("_", "")
    if ":" in text:
        why, fix = "in base 60", "Type the number itself"
    elif re.fullmatch(r"[-+]?0\d+", digits) and int(digits) != value:
        why, fix = "in base 8, for its leading zero", f"Type {int(digits)}"
    elif isinstance(value, int) and key in _TEXT_KEYS and text != str(value):
        why, fix = "as a number", f"Type {value}"
    elif re.fullmatch(r"[-+]?\d+(_+\d*)+", text) and not _GROUPED.fullmatch(text):
        why, fix = "without its underscores", f"Type {value}"
    else:
        return
    _warn(f"{place}{key} is {text}, which is read {why}: as {value}. {fix}, or quote it if it is text.")


def check_argument(value: Any, parameter: inspect.Parameter | None, key: str, numbers_only: bool) -> None:
    """Compares a value with what the parameter's annotation and default say that it takes.

    `numbers_only` is for a callable that is known to fail on text where it takes a number.
    """
    if isinstance(value, Mapping):
        for name, item in () if "_target_" in value else value.items():
            check_argument(item, None, f"{key}.{name}", False)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check_argument(item, parameter, f"{key}.{index}", False)
    elif isinstance(value, str):
        _check_text(value, _kinds(parameter), key, numbers_only)
    elif isinstance(value, int | float) and _kinds(parameter) - {"None", "NoneType"} == {"str"}:
        words = ", which is how YAML reads on, off, yes and no" if isinstance(value, bool) else ""
        _warn(f"{key} takes text, but is {str(value).lower()}{words}. Put the value in quotes.")


def _kinds(parameter: inspect.Parameter | None) -> set[str]:
    """The names in an annotation, which may be a string that cannot be evaluated, and the default's type."""
    if parameter is None:
        return set()
    kinds = set() if parameter.default is parameter.empty else {type(parameter.default).__name__}
    if parameter.annotation is not parameter.empty:
        kinds |= set(re.findall(r"\w+", inspect.formatannotation(parameter.annotation)))
    return kinds - {"Optional", "Union"}


def _check_text(text: str, kinds: set[str], key: str, numbers_only: bool) -> None:
    word, start = text.strip().lower(), f"{key} is the text {text!r}"
    number = bool(kinds & {"int", "float", "ArrayLike", "ScalarOrSchedule"})
    advice = comma_advice(text) if "," in text else "Type one such as 10, 0.5 or 3e-4, without quotes."
    if word in ("null", "~") and kinds != {"str"}:
        _warn(f"{start}, not null. Type null, without quotes.")
    elif kinds & {"str", "Path", "Paths", "PathLike", "Literal", "DTypeLike"}:
        return
    elif number and numbers_only and word not in _TRUTHS:
        raise UserError(f"{start}, but must be a number. {advice}")
    elif word in _TRUTHS or kinds - {"None", "NoneType"} == {"bool"}:
        counts = "true" if text else "false"
        _warn(
            f"{start}, which counts as {counts}. Type {_TRUTHS.get(word, 'true or false')}, without quotes."
        )
    elif _NUMBER.fullmatch(word):
        _warn(f"{start}, not a number. {advice} If it is text, annotate the argument as str.")
