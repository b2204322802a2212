"""The CPU time of `lockstep predict text=hi`, beside that of loading and running the same encoder in `transformers`.

  python -m benchmarks.start_up --run outputs/RUN

Each is a new process, from its start to its exit. They take turns, and the first turn only fills the caches.
Lockstep keeps Python's garbage collector away from the libraries' objects, so one row does that for `transformers` too.
"""

import argparse
import resource
import statistics
import sys
from pathlib import Path

from benchmarks.measuring import measure

BARE = """
import sys, torch
from transformers import AutoModel, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModel.from_pretrained(sys.argv[1])
with torch.no_grad():
    print(model(**tokenizer("hi", return_tensors="pt")).last_hidden_state[0, 0, 0])
"""
UNCOLLECTED = f"import gc; gc.disable(){BARE}gc.freeze()"


def cpu_seconds(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    measure(command, PYTHONDONTWRITEBYTECODE="")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", type=Path, required=True, help="the folder of a finished run")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    run = options.run.absolute()
    commands = {
        "transformers": [sys.executable, "-c", BARE, str(run / "model")],
        "transformers, with no garbage collection": [sys.executable, "-c", UNCOLLECTED, str(run / "model")],
        "lockstep predict": [sys.executable, "-m", "src.predict", f"run_dir={run}", "text=hi"],
    }
    _, *rounds = [[cpu_seconds(command) for command in commands.values()] for _ in range(options.rounds + 1)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print("| | CPU seconds |\n| --- | --- |")
    for name, median in zip(commands, medians, strict=True):
        print(f"| {name} | {median:.2f} ({median / medians[0]:.2f}x) |")


if __name__ == "__main__":
    main()
