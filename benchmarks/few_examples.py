"""Lockstep's defaults against SetFit, on Banking77 with 5 and 10 rows per class. Both train all-MiniLM-L6-v2.

  python -m benchmarks.few_examples --banking77 banking77 [--rows 5 10] [--seeds 0 1 2] [--sides lockstep setfit]

The folder holds train_5.csv, train_10.csv and test.csv. SetFit needs `pip install setfit`, and has the settings of its
paper: 20 pairs of each sort per row, one epoch in batches of 16, and logistic regression. Each run is a process of its
own, timed from its start until it has saved its model and scored the test file.
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.measuring import TRAIN, measure

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def train_setfit(train: str, test: str, seed: str, folder: str) -> None:
    import pandas as pd
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    rows, scored = pd.read_csv(train).rename(columns={"category": "label"}), pd.read_csv(test)
    model = SetFitModel.from_pretrained(ENCODER)
    quiet = {"output_dir": f"{folder}/work", "save_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments(batch_size=16, num_epochs=1, num_iterations=20, seed=int(seed), **quiet)
    Trainer(model, arguments, train_dataset=Dataset.from_pandas(rows)).train()
    accuracy = fmean(model.predict(list(scored.text), as_numpy=True) == scored.category)
    model.save_pretrained(folder)
    Path(folder, "metrics.json").write_text(json.dumps({"test": {"intent": {"accuracy": accuracy}}}))


def command(side: str, train: Path, test: Path, seed: int, scratch: Path) -> list[str]:
    if side == "setfit":
        call = "import sys, benchmarks.few_examples as own; own.train_setfit(*sys.argv[1:])"
        return [sys.executable, "-c", call, str(train), str(test), str(seed), str(scratch / "run")]
    task = {"kind": "classification", "train": str(train), "test": str(test), "text": "text", "label": "category"}
    (scratch / "task.yaml").write_text("# @package _global_\n" + json.dumps({"tasks": {"intent": task}}))
    keys = ["model=minilm", f"seed={seed}", f"data.cache_dir={scratch / 'cache'}", f"run_dir={scratch / 'run'}"]
    return [*TRAIN, f"task={scratch / 'task.yaml'}", *keys]


def cpu_seconds() -> float:
    """Of all child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(side: str, train: Path, test: Path, seed: int) -> tuple[float, float, float]:
    """The accuracy, the seconds, and the CPU's seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        before = cpu_seconds()
        cost = measure(command(side, train, test, seed, Path(scratch)))
        metrics = json.loads(Path(scratch, "run", "metrics.json").read_text())
    return metrics["test"]["intent"]["accuracy"], cost.seconds, cpu_seconds() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--banking77", type=Path, required=True, help="the folder of the data set")
    parser.add_argument("--rows", type=int, nargs="+", default=[5, 10], help="per class")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=("lockstep", "setfit"), default=["lockstep", "setfit"])
    options = parser.parse_args()
    folder = options.banking77.resolve()
    print("| Side | Rows per class | Accuracy | By seed | Seconds | CPU seconds |")
    print("| --- | ---: | ---: | --- | ---: | ---: |", flush=True)
    for rows in options.rows:
        for side in options.sides:
            runs = [run(side, folder / f"train_{rows}.csv", folder / "test.csv", seed) for seed in options.seeds]
            accuracy, seconds, cpu = map(fmean, zip(*runs, strict=True))
            by_seed = ", ".join(f"{each[0]:.4f}" for each in runs)
            print(f"| {side} | {rows} | {accuracy:.4f} | {by_seed} | {seconds:.0f} | {cpu:.0f} |", flush=True)


if __name__ == "__main__":
    main()
