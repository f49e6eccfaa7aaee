"""Compare the values of two checkpoints, whatever their layouts."""

import argparse

from jaxlayout.cli.main import ANY_CHECKPOINT
from jaxlayout.errors import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxlayout diff", description=__doc__)
    parser.add_argument("a", metavar="A", help=ANY_CHECKPOINT)
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument(
        "--only", metavar="PATTERN", action="append", default=[], help="compare these paths; repeatable"
    )
    parser.add_argument("--atol", metavar="X", type=float, help="allow |a - b| <= atol + rtol * |b|")
    parser.add_argument("--rtol", metavar="X", type=float, help="with neither, the bits must be the same")
    arguments = parser.parse_args(argv)

    from jaxlayout.checkpoint.tools.diff import diff

    differences = diff(**vars(arguments))
    for difference in differences:
        print(printable(f"{difference.path}: {difference.description}"))
    bitwise = arguments.atol is None and arguments.rtol is None
    equal = "Equal, bit for bit." if bitwise else "Equal within the tolerance."
    print(f"{len(differences)} path(s) differ." if differences else equal)
    return 1 if differences else 0
