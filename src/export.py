"""`python -m src.export`: the same as `lockstep export`."""

import sys

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
