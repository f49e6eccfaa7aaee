"""Show a recipe's layout and its cost. Allocates no parameters."""

import argparse
import contextlib
import json
import sys

from jaxlayout import store
from jaxlayout.config.compose import load_config, rules_yaml
from jaxlayout.errors import UserError, log
from jaxlayout.plan.cost.hardware import load_hardware


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxlayout plan", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="+recipe=NAME OVERRIDES")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument(
        "--rules", action="store_true", help="print the layout node, with inferred rules spelt out"
    )
    parser.add_argument(
        "--hardware",
        metavar="NAME",
        help="estimate memory and time on v5p-256, h100-8 or the like, or a YAML file",
    )
    parser.add_argument("--compile", action="store_true", help="report the compiler's memory and collectives")
    parser.add_argument(
        "--search", action="store_true", help="find the fastest layouts that fit the hardware"
    )
    parser.add_argument("--html", metavar="FILE", help="also write the plan as one page")
    options = parser.parse_intermixed_args(argv)
    hardware = None if options.hardware is None else load_hardware(options.hardware)
    if options.search and not hardware:
        raise UserError("--search needs to know the devices. Add --hardware NAME, such as v5e-16 or h100-8.")
    page = store.as_path(options.html) if options.html else None
    if page and (page.is_dir() or not (store.is_address(page) or page.parent.is_dir())):
        raise UserError(f"--html {page} must name a file in a folder that exists.")
    config = load_config(overrides=options.overrides)

    from jaxlayout.plan.display.page import render_page
    from jaxlayout.plan.display.terminal import print_report
    from jaxlayout.plan.report import make_report

    # What the user's own code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        report = make_report(config, options.overrides, hardware, options.search, options.compile)
    if options.json:
        print(json.dumps(report.to_json()))
    elif options.rules:
        print(rules_yaml(report.rules(), options.overrides), end="")
    else:
        print_report(report)
    if page:
        try:
            page.write_text(render_page(report, options.overrides), encoding="utf-8")
        except OSError as error:
            raise UserError(f"Cannot write {page}: {error.strerror or error}.") from None
        log.info(f"Wrote {page}.")
    return 0
