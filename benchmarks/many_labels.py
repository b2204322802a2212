"""The memory that validating and calibrating 5,000 labels takes, with the tiny encoder.

python -m benchmarks.many_labels
"""

import random
import tempfile
from pathlib import Path

from benchmarks.measuring import TRAIN, measure
from tests.support import corpus

LABELS = 5000


def main() -> None:
    rng = random.Random(0)
    rows = [{"text": " ".join(rng.choices(corpus.WORDS, k=8)), "label": f"L{i % LABELS}"} for i in range(2 * LABELS)]
    print("| Kind | Peak memory | Time |\n| --- | ---: | ---: |")
    for kind in ("classification", "multilabel"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            file = str(corpus.write_rows(folder / "rows.jsonl", rows))
            tasks = corpus.write_tasks(folder / "tasks.yaml", {"many": {"kind": kind, "train": file, "val": file}})
            command = [*TRAIN, f"task={tasks}", "model=tiny", "trainer.max_steps=2", f"run_dir={folder}/run"]
            cost = measure(command, LOCKSTEP_CACHE=f"{folder}/cache")
        print(f"| {kind} | {cost.peak_mb:,.0f} MB | {cost.seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
