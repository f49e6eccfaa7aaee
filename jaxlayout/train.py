"""`python -m jaxlayout.train +recipe=NAME OVERRIDES`"""

import sys

from jaxlayout.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
