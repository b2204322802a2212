"""Try to get a flattering score from 1,000 rows of Banking77, and set it beside the score on the test file.

  python -m benchmarks.leaks --data data --folder outputs/leaks

Further key=value arguments go to every run. Finished runs in the folder are reused.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd

from benchmarks.measuring import ROOT, TRAIN, measure

BANKING = ["experiment=three", "~tasks.ner", "~tasks.similarity", "trainer.max_steps=null", "model=minilm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    folder, banking = options.folder.absolute(), options.data.absolute() / "banking77"
    folder.mkdir(parents=True, exist_ok=True)
    pool = pd.read_csv(banking / "train.csv").sample(frac=1, random_state=0)
    rows, fresh = pool[:1000], pool[1000:1300]

    def command(name: str, train: pd.DataFrame, *words: str) -> list[str]:
        train.to_csv(folder / "train.csv", index=False)  # each run replaces the file of the one before
        files = [f"tasks.intent.train={folder / 'train.csv'}", f"tasks.intent.test={banking / 'test.csv'}"]
        return [
            *TRAIN,
            *BANKING,
            *files,
            "tasks.intent.val=0.2",
            *words,
            *options.overrides,
            f"run_dir={folder / name}",
        ]

    def train(name: str, *arguments) -> dict:
        measure(command(name, *arguments))
        metrics = json.loads((folder / name / "metrics.json").read_text())
        print(name, *(f"{split} {metrics[split]['intent']['accuracy']:.3f}" for split in ("val", "test")), flush=True)
        return metrics

    def last_lines(words: list[str], count: int) -> None:
        done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        print(*done.stdout.splitlines()[-count:], sep="\n", flush=True)

    train("first", rows)
    from_first = f"init_from={folder / 'first'}"
    train("without final punctuation", rows.assign(text=rows["text"].str.rstrip(".?!")), from_first)
    last_lines(command("folds", rows[1:], from_first, "folds=2"), 1)
    train("more rows", pool[:1300], "data.split_seed=1")
    evaluate = [sys.executable, "-m", "src.evaluate", f"run_dir={folder / 'more rows'}", f"against={folder / 'first'}"]
    last_lines(evaluate, 30)
    pd.concat([fresh, rows]).to_csv(folder / "val.csv", index=False)
    metrics = train("abstain", rows, f"tasks.intent.val={folder / 'val.csv'}", "tasks.intent.options.abstain=0.95")
    print(metrics["rejection"]["test"]["intent"])


if __name__ == "__main__":
    main()
