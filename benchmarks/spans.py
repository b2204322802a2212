"""`kind: spans` against `kind: tagging`, on nested entities (GENIA) and on flat ones (SNIPS), with the tiny encoder.

  python -m benchmarks.spans --data data [--sets genia snips_spans] [--epochs 10]

The last weights are scored on all spans of the validation file, by a count of this script's own. The times are those of
the whole command, with an empty token cache and a validation after each epoch, and then that of its training alone.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import lockstep
from benchmarks.measuring import TRAIN, measure

VALIDATION = {"genia": "dev.jsonl", "snips_spans": "validate.jsonl"}
Span = tuple[int, int, str]


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def spans_of(row: dict) -> set[Span]:
    """Without the spaces at their edges."""
    covered = [(row["text"][start:end], start, end, label) for start, end, label in row["label"]]
    return {(end - len(text.lstrip()), start + len(text.rstrip()), label) for text, start, end, label in covered}


def inner(spans: set[Span]) -> set[Span]:
    return {one for one in spans if any(a <= one[0] and one[1] <= b and (a, b) != one[:2] for a, b, _ in spans)}


def scores(run: Path, rows: list[dict]) -> tuple[float, float | None]:
    """F1, and the share of the inner spans that were found."""
    results = lockstep.load(run).predict("entities", [row["text"] for row in rows])
    found = {(n, each["start"], each["end"], each["label"]) for n, r in enumerate(results) for each in r["entities"]}
    true = {(n, *span) for n, row in enumerate(rows) for span in spans_of(row)}
    hidden = {(n, *span) for n, row in enumerate(rows) for span in inner(spans_of(row))}
    return 2 * len(found & true) / (len(found) + len(true)), len(found & hidden) / len(hidden) if hidden else None


def cpu_seconds() -> float:
    """Of the commands that have ended."""
    return os.times().children_user + os.times().children_system


def compare(kind: str, folder: Path, scratch: Path, epochs: int) -> str:
    train, val, run = folder / "train.jsonl", folder / VALIDATION[folder.name], scratch / "run"
    task = {"kind": kind, "train": str(train), "val": str(val)}
    (scratch / "task.yaml").write_text("# @package _global_\n" + json.dumps({"tasks": {"entities": task}}))
    keys = ["model=tiny", f"trainer.max_epochs={epochs}", "data.batch_size=16", f"data.cache_dir={scratch / 'cache'}"]
    before = cpu_seconds()
    cost = measure([*TRAIN, f"task={scratch / 'task.yaml'}", f"run_dir={run}", "checkpoint.select=last", *keys])
    cpu = cpu_seconds() - before
    f1, recall = scores(run, read(val))
    own = json.loads((run / "metrics.json").read_text())["val"]["entities"]["f1"]
    training = json.loads((run / "audit.json").read_text())["train_s"]
    found = "" if recall is None else f"{recall:.3f}"
    times = f"{cpu:.0f} | {cost.seconds:.0f} | {training:.0f}"
    return f"| {folder.name} | {kind} | {f1:.4f} | {own:.4f} | {found} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sets' folders")
    parser.add_argument("--sets", nargs="+", choices=VALIDATION, default=list(VALIDATION))
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    print("| Set | Kind | F1 | F1 in metrics.json | Inner spans found | CPU seconds | Seconds | Of training |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for name in options.sets:
        for kind in ("tagging", "spans"):
            with tempfile.TemporaryDirectory() as scratch:
                print(compare(kind, options.data.resolve() / name, Path(scratch), options.epochs), flush=True)


if __name__ == "__main__":
    main()
