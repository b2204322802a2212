"""`python -m src.compare`: the same as `lockstep compare`."""

import sys

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
