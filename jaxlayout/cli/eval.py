"""Evaluate a checkpoint on a recipe's data and mesh. Nothing is written."""

import argparse
import contextlib
import json
import sys

from jaxlayout.cli.main import RUN_CHECKPOINT
from jaxlayout.config.compose import load_config, split_recipe
from jaxlayout.errors import UserError, printable
from jaxlayout.run.shutdown import supervised


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxlayout eval", description=__doc__)
    parser.add_argument("checkpoint", metavar="CKPT", help=RUN_CHECKPOINT)
    parser.add_argument("overrides", nargs="*", metavar="+recipe=NAME OVERRIDES")
    parser.add_argument("--json", action="store_true", help="print the step and the metrics as JSON")
    options = parser.parse_intermixed_args(argv)
    if split_recipe([options.checkpoint])[0] or not options.overrides:
        raise UserError(
            "Give a checkpoint and then a recipe, since no code is imported on a checkpoint's word. "
            "For a run's own: jaxlayout eval RUN +recipe=RUN/config.yaml"
        )
    config = load_config(overrides=options.overrides)

    with (
        supervised(config) if config.distributed.given else contextlib.nullcontext(),
        contextlib.redirect_stdout(sys.stderr),  # What the user's code prints is no part of the result.
    ):
        import jax

        from jaxlayout.run.trained import evaluate

        line = evaluate(options.checkpoint, config)
    if jax.process_index() == 0:
        shown = "\n".join(f"{name} {json.dumps(value)}" for name, value in line.items())
        print(json.dumps(line) if options.json else printable(shown))
    return 0
