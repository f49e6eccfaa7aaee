"""Train a recipe."""

import argparse

from omegaconf import OmegaConf

from jaxlayout.config.compose import compose, load_config
from jaxlayout.errors import UserError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxlayout train", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--hydra-help", action="store_true")
    options = parser.parse_intermixed_args(argv)
    if options.cfg == "job":
        # Shown from here, as it stands after the base's -1 has given way.
        shown = compose(options.overrides)
        shown = OmegaConf.select(shown, options.package) if options.package else shown
        if not OmegaConf.is_config(shown):
            raise UserError(f"--package {options.package} names no node of the config.")
        print(OmegaConf.to_yaml(shown, resolve=options.resolve), end="")
        return 0
    if options.cfg or options.multirun or options.info or options.help or options.hydra_help:
        from jaxlayout.cli.hydra_app import run_hydra

        return run_hydra(options.overrides, [word for word in argv if word not in options.overrides])
    config = load_config(overrides=options.overrides)

    from jaxlayout.training.run import train

    train(config)
    return 0
