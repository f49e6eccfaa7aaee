"""Take one step under the layout and one on a single device, and compare them."""

import argparse

from jaxlayout.config.compose import load_config
from jaxlayout.errors import log, printable
from jaxlayout.layout.mesh import format_mesh


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxlayout check", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="+recipe=NAME OVERRIDES")
    config = load_config(overrides=parser.parse_args(argv).overrides)

    from jaxlayout.run.check import GRADIENT_TOLERANCE, LOSS_TOLERANCE, check

    found = check(config)
    axes = format_mesh(found.mesh)
    if not axes:
        log.warning("The mesh is one device, so no split is put to the test. Add mesh.simulate=8.")
    same_start = found.arrays - len(found.different_at_start)
    right = len(found.gradient_errors) - len(found.wrong_gradients)
    lines = [
        f"initial values: {same_start} of {found.arrays} arrays have the same bits",
        *(f"  {path} differs" for path in found.different_at_start),
        f"loss: relative error {found.loss_error:.1e} (tolerance {LOSS_TOLERANCE:.0e})",
        f"gradients: {right} of {len(found.gradient_errors)} agree; largest relative error "
        f"{max(found.gradient_errors.values()):.1e} (tolerance {GRADIENT_TOLERANCE:.0e})",
        *(f"  {path} differs by {error:.1e}" for path, error in found.wrong_gradients.items()),
        f"The step on {axes or 'this mesh'} {'matches' if found.same else 'does NOT match'} one device's.",
    ]
    print(printable("\n".join(lines)))
    return 0 if found.same else 1
