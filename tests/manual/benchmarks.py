"""Takes each benchmark that is given as far as parsing its arguments. Measuring takes minutes to hours."""

import argparse
import multiprocessing
import runpy
import shlex
import sys
from pathlib import Path

import jaxlayout.run.driver  # noqa: F401  (Imported once, for all that are forked.)


def parse_and_leave(parser, *_):
    options, unknown = parser.parse_known_args()
    assert not unknown, unknown
    for action in parser._get_positional_actions():
        if isinstance(action.default, list):  # Parts, of which the default is all.
            assert set(getattr(options, action.dest)) <= set(action.default), action.default
    sys.exit(0)


def start(command):
    words = shlex.split(command)
    words = words[words.index("python") + 1 :]
    if words[0] == "-m":
        path = Path(words[1].replace(".", "/"))
        file, arguments = path / "__main__.py" if path.is_dir() else path.with_suffix(".py"), words[2:]
    else:
        file, arguments = Path(words[0]), words[1:]
        sys.path[0] = str(file.parent)
    sys.argv = [str(file), *arguments]
    argparse.ArgumentParser.parse_args = parse_and_leave
    parses = "parse_args" in file.read_text()
    assert parses or not arguments, f"{file} has no parser for {arguments}"
    runpy.run_path(str(file), run_name="__main__" if parses else file.stem)


if __name__ == "__main__":
    for line in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=start, args=(line,))
        process.start()
        process.join()
        assert process.exitcode == 0, line
