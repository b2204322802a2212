"""`python -m src.evaluate`: the same as `lockstep evaluate`."""

import sys

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
