"""Show a recipe's layout and its cost. Allocates no parameters."""

import argparse
import contextlib
import json
import sys

from jaxlayout.config.compose import load_config


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxlayout plan", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="+recipe=NAME OVERRIDES")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(argv)
    config = load_config(overrides=options.overrides)

    from jaxlayout.layout.mesh import planned_sizes
    from jaxlayout.plan.table import print_layout
    from jaxlayout.training.arrangement import arrange
    from jaxlayout.training.blueprint import Blueprint

    # What the user's own code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        arrangement = arrange(Blueprint(config), planned_sizes(config.mesh))
        modules = [path for paths in arrangement.blueprint.modules for path in paths]
        arrangement.review()
    if options.json:
        print(json.dumps(arrangement.layout.to_json() | {"modules": modules}))
    else:
        print_layout(arrangement)
    return 0
