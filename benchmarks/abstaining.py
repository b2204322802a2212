"""`options.abstain` on a test set, with MiniLM. The figures are this script's own counts, from `predict`.

  python -m benchmarks.abstaining --data data [--epochs 3] [--abstain 0.98] [--init-from RUN]
  python -m benchmarks.abstaining --data data --folds 5 --abstain 0.9 [--rows 300] [--seed 0]

The first is on CLINC150, where no out-of-scope text is used before the test. With `--init-from`, that run's weights
are used as they are. The second trains on random rows of Banking77, with the defaults and no validation set.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

import lockstep
from benchmarks.measuring import TRAIN, measure


def train(folder: Path, scratch: Path, options: argparse.Namespace) -> Path:
    task = {"kind": "classification", "train": str(folder / "train.csv"), "val": str(folder / "val.csv")}
    task["options"] = {"abstain": options.abstain}
    (scratch / "task.yaml").write_text("# @package _global_\n" + json.dumps({"tasks": {"intent": task}}))
    keys = [f"trainer.max_epochs={options.epochs}", "trainer.check_val_every_n_epoch=null"]
    if options.init_from:
        keys += [f"init_from={options.init_from.resolve()}", "trainer.max_steps=1", "optim.lr=0"]
    measure([*TRAIN, f"task={scratch / 'task.yaml'}", f"run_dir={scratch / 'run'}", *keys])
    return scratch / "run"


def with_folds(folder: Path, options: argparse.Namespace) -> None:
    """An answer to a test row of a class that the sample lacks counts as wrong."""
    rows, test = pd.read_csv(folder / "train.csv"), pd.read_csv(folder / "test.csv")
    task = {"kind": "classification", "train": rows.sample(options.rows, random_state=options.seed)}
    task |= {"label": "category", "options": {"abstain": options.abstain}}
    with tempfile.TemporaryDirectory() as scratch:
        run = lockstep.train({"intent": task}, folds=options.folds, run_dir=Path(scratch, "run"))
        results = pd.DataFrame(lockstep.load(run.dir).predict("intent", test["text"].tolist(), top_k=1))
    right, answered = results["scores"].map(min) == test["category"], ~results["abstained"]
    print(f"Accuracy with every row answered: {right.mean():.4f}")
    print(f"Answered: {answered.mean():.4f}, with an accuracy of {right[answered].mean():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds clinc150/ and banking77/")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--abstain", type=float, default=0.98)
    parser.add_argument("--init-from", type=Path)
    parser.add_argument("--folds", type=int)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="picks the rows")
    options = parser.parse_args()
    if options.folds:
        return with_folds(options.data / "banking77", options)
    folder = options.data.resolve() / "clinc150"
    test, others = pd.read_csv(folder / "test.csv"), (folder / "oos_test.txt").read_text(encoding="utf-8").splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        model = lockstep.load(train(folder, Path(scratch), options))
        results = pd.DataFrame(model.predict("intent", [*test["text"], *others], top_k=1))
    in_scope = results.index < len(test)
    right = results["scores"][in_scope].map(min) == test["label"]  # the one label in `scores`
    answered = ~results["abstained"][in_scope]
    print(f"Accuracy in scope, with every row answered: {right.mean():.4f}")
    for key in ("score", "confidence"):
        print(f"AUROC of {key}: {roc_auc_score(in_scope, results[key]):.4f}")
    print(f"Answered: {answered.mean():.4f}, with an accuracy of {right[answered].mean():.4f}")
    print(f"Out of scope, rejected: {results['abstained'][~in_scope].mean():.4f}")
    least = results["score"][in_scope].quantile(1 - answered.mean())
    print(f"The same for a least score that answers as many: {(results['score'][~in_scope] < least).mean():.4f}")


if __name__ == "__main__":
    main()
