"""What slips of the mouse do to a model: spans that lack their last letter.

python -m benchmarks.slips --data data [--kind spans]     trains the tiny encoder on CoNLL04, clean and with 35 slips
python -m benchmarks.slips --data data --shares           what is decided on GENIA and SNIPS, by the share of slips
"""

import argparse
import json
import random
import re
import tempfile
from itertools import product
from pathlib import Path

import lockstep
from lockstep.data.cache import Cache
from lockstep.data.doubts import doubts_about
from lockstep.data.prepare import Preparer
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.labels import Decisions
from lockstep.tasks.spec import TaskSpec

TINY = "google/bert_uncased_L-2_H-128_A-2"


def with_slips(source: Path, target: Path, share: float, seed: int = 0) -> int:
    """Writes `source` with this share of its spans shortened by a letter, and returns their number."""
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    spans = [(row["text"], span) for row in rows for span in row.get("entities", row.get("label"))]
    end = "end_offset" if isinstance(spans[0][1], dict) else 1
    possible = [span for text, span in spans if span[end] > 1 and text[span[end] - 2 : span[end]].isalpha()]
    chosen = random.Random(seed).sample(possible, min(len(possible), round(share * len(spans))))
    for span in chosen:
        span[end] -= 1
    target.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return len(chosen)


def train_on_conll04(folder: Path, kind: str, scratch: Path) -> None:
    lines = ["| Slips | Test F1 | SHA-256 of the weights |", "| ---: | ---: | --- |"]
    for share in (0, 35 / 3377):
        slips = with_slips(folder / "train.jsonl", scratch / "train.jsonl", share)
        tasks = {"t": {"kind": kind, "train": str(scratch / "train.jsonl"), "test": str(folder / "test.jsonl")}}
        keys = {"model": "tiny", "data": {"batch_size": 16}, "trainer": {"max_epochs": 10}}
        run = lockstep.train(tasks, run_dir=scratch / f"run-{slips}", **keys)
        weights = re.findall(r"SHA-256 of the weights: (\w{16})", (run.dir / "train.log").read_text())[-1]
        lines.append(f"| {slips} | {run.metrics['test']['t']['f1']:.4f} | {weights} |")
    print(*lines, sep="\n")


def show_decisions(data: Path, scratch: Path) -> None:
    preparer, tokenizer = Preparer(scratch, Cache(scratch / "cache")), Pretrained(TINY, weights=False).tokenizer
    print("| Set | Slips | Words are cut at | The run |", "| --- | ---: | --- | --- |", sep="\n")
    for name, share in product(("genia", "snips_spans"), (0, 0.01, 0.04, 0.1, 0.3, 1)):
        slips = with_slips(data / name / "train.jsonl", scratch / "train.jsonl", share)
        task = preparer.task("t", TaskSpec(kind="spans", train="train.jsonl"), tokenizer, Decisions(128))
        stop = next((doubt.finding for doubt in doubts_about(task) if doubt.grave), "trains")
        print(f"| {name} | {slips} | {', '.join(task.decided.of_kind['cuts']) or 'nowhere'} | {stop} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sets' folders")
    parser.add_argument("--kind", choices=("tagging", "spans"), default="spans")
    parser.add_argument("--shares", action="store_true", help="show the decisions, and train nothing")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.shares:
            show_decisions(options.data.resolve(), Path(scratch))
        else:
            train_on_conll04(options.data.resolve() / "conll04", options.kind, Path(scratch))


if __name__ == "__main__":
    main()
