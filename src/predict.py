"""`python -m src.predict`: the same as `lockstep predict`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # this checkout's code, installed or not

from lockstep.commands.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
