"""`python -m src.evaluate`: the same as `lockstep evaluate`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # this checkout's code, installed or not

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
