"""The tiny encoder's accuracy on Women's E-Commerce Clothing Reviews, from all eight columns.

  python -m benchmarks.columns --clothing clothing

It trains on all of train.csv with the defaults, and scores test.csv.
"""

import argparse
import tempfile
from pathlib import Path

import lockstep

COLUMNS = ["Title", "Review Text", "Rating", "Age", "Positive Feedback Count"]
COLUMNS += ["Division Name", "Department Name", "Class Name"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clothing", type=Path, required=True, help="the folder of train.csv and test.csv")
    parser.add_argument("--columns", nargs="+", default=COLUMNS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    task = {"kind": "classification", "text": options.columns, "label": "Recommended IND"}
    task |= {split: options.clothing / f"{split}.csv" for split in ("train", "test")}
    scores = []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            run = lockstep.train({"recommended": task}, run_dir=folder, model="tiny", seed=seed)
            scores.append(run.metrics["test"]["recommended"]["accuracy"])
    print(f"Accuracy: {sum(scores) / len(scores):.4f} ({', '.join(f'{score:.4f}' for score in scores)})")


if __name__ == "__main__":
    main()
