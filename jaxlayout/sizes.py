"""Numbers of bytes, as people read and write them."""

import re

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and its kin)

from jaxlayout.errors import UserError


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def parse_bytes(size: int | str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([kmgt])(i?)(b?)|b?)", str(size).strip().lower())
    if match:
        number, prefix, binary, byte = match.groups()
        base = 1000 if byte and not binary else 1024
        if count := int(float(number) * base ** (" kmgt".index(prefix or " "))):
            return count
    raise UserError(f"--memory {size!r} is not a size. Give one such as 512MiB or 2GiB.")
