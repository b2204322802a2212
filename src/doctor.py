"""`python -m src.doctor`: the same as `lockstep doctor`."""

import sys

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["doctor", *sys.argv[1:]])
