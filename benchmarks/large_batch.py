"""What cached gradients cost an embedding task, and the memory of a batch of 2,048.

  python -m benchmarks.large_batch --data data

The pairs are WikiQA's questions and sentences. Further key=value arguments go to Lockstep.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measuring import TRAIN, measure
from tests.support import corpus

ROWS = {  # the batch size, the token budget and the steps
    "64 pairs at once": (64, "null", 8),
    "64 pairs, cached in passes of 1,024 tokens": (64, 1024, 8),
    "2,048 pairs, cached in passes of 4,096 tokens": (2048, 4096, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", type=Path, required=True, help="the folder of wikiqa/")
    options = parser.parse_intermixed_args()
    task = {"kind": "embedding", "train": str(options.data.absolute() / "wikiqa" / "train.tsv")}
    print("| Batch | Tokens/s | Peak memory |\n| --- | ---: | ---: |")
    for name, (batch, budget, steps) in ROWS.items():
        with tempfile.TemporaryDirectory() as folder:
            tasks = corpus.write_tasks(Path(folder, "tasks.yaml"), {"t": task | {"text": ["question", "sentence"]}})
            sizes = [f"data.batch_size={batch}", f"data.micro_batch_tokens={budget}", f"trainer.max_steps={steps}"]
            cost = measure([*TRAIN, f"task={tasks}", f"run_dir={folder}/run", *sizes, *options.overrides])
            audit = json.loads(Path(folder, "run", "audit.json").read_text())
        speed = sum(rank["tokens"] for rank in audit["ranks"]) / audit["train_s"]
        print(f"| {name} | {speed:,.0f} | {cost.peak_mb:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
