import sys

from jaxlayout.cli.main import main

sys.exit(main())
