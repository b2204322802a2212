"""`python -m src.predict`: the same as `lockstep predict`."""

import sys

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
