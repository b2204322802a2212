"""`python -m src.serve`: the same as `lockstep serve`."""

import sys

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
