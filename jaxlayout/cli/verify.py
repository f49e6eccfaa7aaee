"""Check every stored byte of a checkpoint against its checksum."""

import argparse

from jaxlayout.cli.main import ANY_CHECKPOINT
from jaxlayout.errors import printable
from jaxlayout.sizes import format_bytes


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxlayout verify", description=__doc__)
    parser.add_argument("checkpoint", metavar="CKPT", help=ANY_CHECKPOINT)
    arguments = parser.parse_args(argv)

    from jaxlayout.checkpoint.tools.verify import verify

    verdict = verify(arguments.checkpoint)
    size = format_bytes(verdict.bytes_read)
    if verdict.damage:
        lines = [f"{verdict.path} is damaged:", *(f"  {problem}" for problem in verdict.damage)]
    elif verdict.unproven:
        lines = [f"{verdict.path} is readable: all {size} of its arrays decode."]
    else:
        lines = [f"{verdict.path} is sound: its metadata and {size} of arrays match their checksums."]
    print(printable("\n".join([*lines, *verdict.unproven])))
    return 1 if verdict.damage else 0
