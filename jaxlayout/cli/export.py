"""Write a checkpoint as a Hugging Face model folder."""

import argparse

from jaxlayout.errors import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxlayout export", description=__doc__)
    parser.add_argument("checkpoint", metavar="CKPT", help="a run folder or a checkpoint of a built-in model")
    parser.add_argument("folder", metavar="DIR", help="the folder to write; it must be new or empty")
    parser.add_argument(
        "--adapter", action="store_true", help="write train.lora's adapters for peft, not merged weights"
    )
    arguments = parser.parse_args(argv)

    from jaxlayout.checkpoint.huggingface.export import export

    stored = export(arguments.checkpoint, arguments.folder, arguments.adapter)
    print(printable(f"Exported step {stored.step} to {arguments.folder}"))
    return 0
