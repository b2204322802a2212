"""What tuned thresholds gain on GoEmotions, on rows that they never saw.

  python -m benchmarks.thresholds --goemotions goemotions

The even rows of the dev file choose the model and its thresholds. scikit-learn scores the odd rows.
"""

import argparse
import csv
import tempfile
from pathlib import Path

from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import lockstep

LABELS = [str(number) for number in range(28)]


def read(path: Path) -> list[dict]:
    with path.open(newline="", encoding="utf-8") as file:
        return [{"text": text, "label": labels.split(",")} for text, labels, _ in csv.reader(file, delimiter="\t")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--goemotions", type=Path, required=True, help="the folder of train.tsv and dev.tsv")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    dev = read(options.goemotions / "dev.tsv")
    task = {"kind": "multilabel", "train": read(options.goemotions / "train.tsv"), "val": dev[::2]}
    with tempfile.TemporaryDirectory() as folder:
        keys = {"model": "tiny", "trainer": {"max_epochs": options.epochs}, "checkpoint": {"select": "best"}}
        run = lockstep.train({"emotion": task}, run_dir=folder, **keys)
        answers = lockstep.load(run.dir).predict("emotion", dev[1::2], top_k=len(LABELS))
    chosen = {
        "0.5": [[label for label, score in answer["scores"].items() if score > 0.5] for answer in answers],
        "tuned": [answer["prediction"] for answer in answers],
    }
    marks = MultiLabelBinarizer(classes=LABELS).fit_transform
    truth = marks([row["label"] for row in dev[1::2]])
    print("| Thresholds | Macro F1 | Micro F1 | Rows with no label |\n| --- | ---: | ---: | ---: |")
    for name, labels in chosen.items():
        macro, micro = (f1_score(truth, marks(labels), average=mean, zero_division=0) for mean in ("macro", "micro"))
        print(f"| {name} | {macro:.3f} | {micro:.3f} | {labels.count([]) / len(labels):.0%} |")


if __name__ == "__main__":
    main()
