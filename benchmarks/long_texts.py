"""What reading a long text whole gains on Pang and Lee's movie reviews, with the tiny encoder.

  python -m benchmarks.long_texts --reviews review_polarity            # trains on folds 1 to 3, and scores fold 4
  python -m benchmarks.long_texts --reviews review_polarity --pooling  # trains on folds 1 and 2, and scores fold 3

The folder has `pos/` and `neg/`, from version 2.0 of the data. The scored fold chooses no checkpoint.
"""

import argparse
import tempfile
from pathlib import Path

from torch import Tensor

import lockstep
from lockstep.tasks.classification import Classification

READINGS = {
    "the first 128 tokens": {"max_length": 128},
    "both ends, 128 tokens": {"max_length": 128, "truncate": "middle"},
    "the defaults": {},
}
POOLINGS = {
    "log-mean-exp": {},
    "mean": {"kind": "benchmarks.long_texts.ByMean"},
    "maximum": {"kind": "benchmarks.long_texts.ByMaximum"},
}


class ByMean(Classification):
    def pool_windows(self, logits: Tensor) -> Tensor:
        return logits.mean(0)


class ByMaximum(Classification):
    def pool_windows(self, logits: Tensor) -> Tensor:
        return logits.amax(0)


def read(folder: Path, folds: list[int]) -> list[dict]:
    """The files `cv000…` to `cv099…` are fold 1."""
    files = [file for fold in folds for file in sorted(folder.glob(f"*/cv{fold - 1}*.txt"))]
    return [{"text": file.read_text(encoding="utf-8"), "label": file.parent.name} for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reviews", type=Path, required=True)
    parser.add_argument("--pooling", action="store_true", help="compare ways to pool the windows")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    variants, folds, scored = (POOLINGS, [1, 2], 3) if options.pooling else (READINGS, [1, 2, 3], 4)
    task = {"kind": "classification", "train": read(options.reviews, folds), "test": read(options.reviews, [scored])}
    table = ["| | Accuracy | Loss |", "| --- | ---: | ---: |"]
    for name, keys in variants.items():
        with tempfile.TemporaryDirectory() as folder:
            run = lockstep.train({"reviews": task | keys}, model="tiny", seed=options.seed, run_dir=folder)
            scores = run.metrics["test"]["reviews"]
        table.append(f"| {name} | {scores['accuracy']:.3f} | {scores['loss']:.3f} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
