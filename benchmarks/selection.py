"""How much each value of `checkpoint.select` flatters `val`, and what its weights score on other rows.

python -m benchmarks.selection --data DATA --runs RUNS

Each case trains once on 1,000 rows, and keeps what every row of a large pool adds to its metrics after each epoch.
Validation sets are then drawn from the pool with replacement, and the score on the whole pool is the test score.
A choice flatters by how far its `val` lies above the mean `val` of the same weights. Of two epochs that tie, the
later counts as the best. The cases under `--tuning` are those on which `NOISE_FACTOR` was chosen.
"""

import argparse
import csv
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, Trainer
from torchmetrics import Metric

import lockstep
from lockstep.callbacks import BestModel, noise
from lockstep.scoring import Scorer, as_scores, new_metrics, val_score
from lockstep.storage.saved_model import load_network

TRAINING_ROWS, POOL_ROWS = 1000, 1500


class Case(NamedTuple):
    file: str
    text: list[str]
    label: str
    metrics: list[str]
    model: str = "minilm"
    kind: str = "classification"
    wrong: float = 0.0  # the share of training rows that get a random row's label, so that the run overfits
    epochs: int = 5


PAIR = ["sentence1", "sentence2"]
REPORTED = {
    "Banking77": Case("banking77/train.csv", ["text"], "category", ["accuracy", "f1"]),
    "SST-2": Case("glue/SST-2/train.tsv", ["sentence"], "label", ["accuracy"]),
    "CoLA": Case("glue/CoLA/train.tsv", ["3"], "1", ["mcc"]),
    "STS-B": Case("glue/STS-B/train.tsv", PAIR, "score", ["pearson", "mse"], "tiny", "regression"),
    "WNUT-17": Case("wnut17/wnut17train.conll", [], "", ["f1"], "tiny", "tagging"),
    "Banking77, overfitted": Case(
        "banking77/train.csv", ["text"], "category", ["accuracy"], "tiny", wrong=0.4, epochs=20
    ),
}
TUNING = {
    "CLINC150": Case("clinc150/train.csv", ["text"], "label", ["accuracy", "f1"], "tiny"),
    "MRPC": Case("glue/MRPC/train.tsv", ["#1 String", "#2 String"], "Quality", ["accuracy", "f1", "mcc"], "tiny"),
    "Clothing": Case("clothing/train.csv", ["Title"], "Recommended IND", ["accuracy", "mcc"], "tiny"),
    "Clothing, rating": Case("clothing/train.csv", ["Title"], "Rating", ["pearson", "mse"], "tiny", "regression"),
    "SNIPS, overfitted": Case("snips/train.jsonl", ["text"], "intent", ["accuracy"], "tiny", wrong=0.4, epochs=10),
}


def read(case: Case, data: Path) -> pd.DataFrame:
    file = data / case.file
    if case.kind == "tagging":
        blocks = file.read_text().replace("\n\t\n", "\n\n").strip().split("\n\n")
        sentences = [zip(*(line.split("\t") for line in block.split("\n")), strict=True) for block in blocks]
        return pd.DataFrame([{"tokens": list(words), "tags": list(tags)} for words, tags in sentences])
    if file.suffix == ".jsonl":
        rows = pd.read_json(file, lines=True)
    elif file.suffix == ".csv":
        rows = pd.read_csv(file)
    else:
        header = None if case.label.isdigit() else 0
        rows = pd.read_csv(file, sep="\t", quoting=csv.QUOTE_NONE, header=header).rename(columns=str)
    return rows[[*case.text, case.label]].dropna().drop_duplicates(case.text)


class RowStates(Callback):
    """After each epoch, adds to `file` what each row of the pool adds to each metric's states."""

    def __init__(self, file: str) -> None:
        self.file, self.epochs = Path(file), []

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        task, feeds = module.network.tasks["task"], module.data.splits["val"]
        metrics, rows = new_metrics(task), {}
        for batch, output in Scorer(module.network, module.data.loading).read(feeds):
            inputs = task.metric_inputs(output.logits, batch.data)
            states = zip(*(metric.row_states(*inputs) for metric in metrics.values()), strict=True)
            rows |= {row: dict(zip(metrics, own, strict=True)) for row, own in zip(batch.ids, states, strict=True)}
        self.epochs.append([rows[row] for row in sorted(rows.keys() - feeds["task"].shared)])
        self.file.write_bytes(pickle.dumps(self.epochs))


def train(case: Case, data: Path, folder: Path) -> None:
    rows = read(case, data).sample(frac=1, random_state=0)
    training, pool = rows[:TRAINING_ROWS].copy(), rows[TRAINING_ROWS:][:POOL_ROWS]
    if wrong := round(case.wrong * len(training)):
        training.loc[training.index[:wrong], case.label] = training[case.label].to_numpy()[-wrong:]
    if case.kind == "classification":
        pool = pool[pool[case.label].isin(training[case.label])]
    columns = {"text": case.text, "label": case.label} if case.text else {}
    folder.mkdir(parents=True, exist_ok=True)
    lockstep.train(
        {"task": {"kind": case.kind, "train": training, "val": pool, **columns}},
        model=case.model,
        run_dir=folder / "run",
        trainer={"max_epochs": case.epochs, "check_val_every_n_epoch": case.epochs // 5, "limit_val_batches": 1},
        checkpoint={"select": "last"},
        callbacks={"rows": {"_target_": "benchmarks.selection.RowStates", "file": str(folder / "rows.pickle")}},
    )


class Pool:
    """Scores any selection of the pool's rows by one metric, as it was after one epoch."""

    def __init__(self, metric: Metric, rows: list[dict[str, Any]]) -> None:
        self.metric, self.states = metric, {}
        metric.reset()
        for name, empty in metric.metric_state.items():
            if isinstance(empty, list):
                if name in rows[0]:
                    self.states[name] = np.array([row[name][0] for row in rows]), None
                continue
            added = np.zeros((len(rows), empty.numel()))
            for number, row in enumerate(rows):
                added[number, list(row[name])] = list(row[name].values())
            self.states[name] = added, empty.shape

    def score(self, rows: np.ndarray) -> float:
        for name, (added, shape) in self.states.items():
            state = torch.from_numpy(added[rows])
            setattr(self.metric, name, [state] if shape is None else state.sum(0).view(shape))
        return float(type(self.metric).compute(self.metric))

    def merit(self, score: float) -> float:
        """As it counts in `val/score`."""
        scores = {"task": as_scores(0, {"score": score, "loss": 0.0})}
        return val_score(scores, {"task": ("score", self.metric.higher_is_better)}).score


def compare(epochs: list[Pool], size: int, rows: int, draws: int, factors: list[float]) -> list[str]:
    """For `best`, `last`, and `auto` with each factor: how much it flatters, and its test score."""
    generator, last, parts = np.random.default_rng(rows), len(epochs) - 1, range(noise.PARTS)
    places = [noise.deal(np.arange(rows)) == part for part in parts]
    val, chosen, callback = [], [], BestModel("", "auto")
    for drawn in generator.integers(size, size=(draws, rows)):
        val.append([pool.score(drawn) for pool in epochs])
        merits = [(pool.merit(score), epoch) for epoch, (pool, score) in enumerate(zip(epochs, val[-1], strict=True))]
        best = max(merits)[1]
        callback.best, callback.latest = (
            {
                "step": epoch,
                "standing": merits[epoch],
                "parts": [epochs[epoch].merit(epochs[epoch].score(drawn[part])) for part in places if best != last],
            }
            for epoch in (best, last)
        )
        chosen.append([best, last])
        for noise.NOISE_FACTOR in factors:
            chosen[-1].append(callback.choice(last)[0])
    val, test = np.nan_to_num(val), np.array([pool.score(np.arange(size)) for pool in epochs])
    flattery = np.take_along_axis(val - val.mean(0), np.array(chosen), 1).mean(0)
    flattery *= 1 if epochs[0].metric.higher_is_better else -1
    return [f"{above:+z.3f}, {score:.3f}" for above, score in zip(flattery, test[chosen].mean(0), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    parser.add_argument("--runs", type=Path, required=True, help="where the runs are kept, and found again")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", default=[50, 200])
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--factors", type=float, nargs="+", default=[noise.NOISE_FACTOR])
    options = parser.parse_args()
    cases = TUNING if options.tuning else REPORTED
    for name, case in cases.items():
        if not (options.runs / name / "run" / "metrics.json").exists():
            train(case, options.data, options.runs / name)
    columns = ["Case", "Metric", "Rows", "best", "last", *(f"auto at {factor:g}" for factor in options.factors)]
    print("Each cell has how much `val` is flattered, and the test score.\n")
    print("|", *(f"{column} |" for column in columns), "\n|" + " --- |" * len(columns))
    for name, case in cases.items():
        metrics = new_metrics(load_network(options.runs / name / "run").tasks["task"])
        kept = pickle.loads((options.runs / name / "rows.pickle").read_bytes())
        for metric in case.metrics:
            epochs = [Pool(metrics[metric], [row[metric] for row in epoch]) for epoch in kept]
            for rows in options.rows:
                cells = compare(epochs, len(kept[0]), rows, options.draws, options.factors)
                print("|", *(f"{cell} |" for cell in (name, metric, rows, *cells)), flush=True)


if __name__ == "__main__":
    main()
