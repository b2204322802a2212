"""How many flipped labels `suspects.csv` finds in Banking77, beside cleanlab on the same folds' probabilities.

  pip install cleanlab
  python -m benchmarks.wrong_labels --banking77 banking77 --folder outputs/flipped

A tenth of the training rows get another label at random. Each method then names a tenth of the rows.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores

import lockstep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--banking77", type=Path, required=True, help="the folder of train.csv")
    parser.add_argument("--folder", type=Path, required=True, help="for the flipped file and the run")
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--folds", type=int, default=5)
    options = parser.parse_args()

    rows, generator = pd.read_csv(options.banking77 / "train.csv"), np.random.default_rng(0)
    labels, names = pd.factorize(rows["category"], sort=True)
    flipped = generator.choice(len(rows), len(rows) // 10, replace=False)
    labels[flipped] = (labels[flipped] + generator.integers(1, len(names), len(flipped))) % len(names)
    file = options.folder / "flipped.jsonl"  # where a row's number is its line, less 1
    options.folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"text": rows["text"], "label": names[labels]}).to_json(file, orient="records", lines=True)

    task = {"kind": "classification", "train": str(file.absolute())}
    run = lockstep.train({"intent": task}, model=options.model, folds=options.folds, run_dir=options.folder / "run")
    probabilities = np.zeros((len(rows), len(names)))
    for fold, own in pd.read_parquet(run.dir / "predictions/val/intent.parquet").groupby("fold"):
        model = lockstep.load(run.dir / f"fold-{fold}")
        answers = model.predict("intent", rows["text"][own["row"]].tolist(), top_k=len(names))
        probabilities[own["row"]] = [[answer["scores"][name] for name in names] for answer in answers]

    by_quality = get_label_quality_scores(labels, probabilities).argsort()
    issues = find_label_issues(labels, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
    ranked = {
        "suspects.csv": pd.read_csv(run.dir / "suspects.csv")["line"].to_numpy() - 1,
        "cleanlab's `get_label_quality_scores`": by_quality,
        "cleanlab's `find_label_issues`": issues,
    }
    print(f"| Ranking | Flipped rows among its first {len(flipped):,} |\n| --- | ---: |")
    for name, order in ranked.items():
        print(f"| {name} | {np.isin(order[: len(flipped)], flipped).sum():,} |")


if __name__ == "__main__":
    main()
