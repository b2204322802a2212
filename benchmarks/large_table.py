"""The memory and the time that scoring a large set takes, with its table, intervals and slices.

python -m benchmarks.large_table --rows 100000 1000000
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import TRAIN, measure
from tests.support import corpus, encoders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)

        def write(name: str, count: int) -> Path:
            rows = (corpus.classification(rng, i) | {"channel": i % 7} for i in range(count))
            return corpus.write_rows(folder / f"{name}.jsonl", rows)

        task = {"kind": "classification", "train": str(write("train", 300)), "slices": ["channel"]}
        tasks, cache = corpus.write_tasks(folder / "tasks.yaml", {"t": task}), f"{folder}/cache"
        encoder, run_dir = encoders.build("bert", folder / "bert"), f"run_dir={folder}/run"
        measure([*TRAIN, f"task={tasks}", f"model.encoder={encoder}", run_dir], LOCKSTEP_CACHE=cache)
        print("| Rows | Peak memory | Time |\n| ---: | ---: | ---: |")
        for count in options.rows:
            command = [sys.executable, "-m", "src.evaluate", run_dir, "split=test", "data.batch_size=512"]
            cost = measure([*command, f"tasks.t.test={write('test', count)}"], LOCKSTEP_CACHE=cache)
            print(f"| {count:,} | {cost.peak_mb:,.0f} MB | {cost.seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
