"""`python -m src.train`: the same as `lockstep train`."""

import sys

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
