"""How much the rows that `lockstep select` picks are worth. Known labels play the annotator.

  python -m benchmarks.labelling rounds --data DATA [--sets banking77 clinc150] [--seeds 0 1 2]
  python -m benchmarks.labelling methods --data DATA [--sets banking77 slots spans slot_types] [--seeds 0 1 2]
  python -m benchmarks.labelling scale --data DATA [--rows 100000 1000000]

`rounds` labels 300, 150 and 150 rows, and scores MiniLM on the test file. `methods` compares ways to pick a second
round, on held-out rows of the training files. `scale` times the command. DATA has the folders banking77, clinc150,
snips and snips_spans.
"""

import argparse
import logging
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import lockstep
from benchmarks.measuring import measure
from lockstep.addons.select.method import chosen_rows

Rows = list[dict[str, Any]]
Scores = Iterator[tuple[str, float]]


def read(data: Path, name: str, split: str = "train") -> Rows:
    if name in ("banking77", "clinc150"):
        table = pd.read_csv(data / name / f"{split}.csv").rename(columns={"category": "label"})
    elif name == "spans":
        table = pd.concat(pd.read_json(file, lines=True) for file in sorted(data.glob("snips_spans/*.jsonl")))
    else:
        table = pd.read_json(data / "snips" / "train.jsonl", lines=True)[:7000]
        tags = table.slots.map(lambda slots: slots.split() if isinstance(slots, str) else slots)
        if name == "slots":
            table = table.assign(text=table.text.str.split(), label=tags)
        else:
            table = table.assign(label=tags.map(lambda own: sorted({tag[2:] for tag in own if tag != "O"})))
    return table[["text", "label"]].to_dict("records")


def train(rows: Rows, test: Rows, folder: Path, kind: str = "classification", val: Rows | None = None, **keys: Any):
    labelled = [{"text": row["text"], "label": row["label"]} for row in rows]
    task = {"kind": kind, "train": labelled, "val": val, "test": test, "text": "text", "label": "label"}
    run = lockstep.train({"task": task}, run_dir=tempfile.mkdtemp(dir=folder), data={"cache_dir": folder}, **keys)
    return run.dir, run.metrics["test"]["task"]["accuracy" if kind == "classification" else "f1"]


def rounds(data: Path, name: str, seed: int, folder: Path) -> Scores:
    """`select` never picks a text of the test file for a model that is scored on it."""
    pile, test = read(data, name), read(data, name, "test")
    for count in (300, 600) if name == "banking77" else (600,):
        drawn = lockstep.select(pile, count, random=True, seed=seed)
        yield f"{count} at random", train(drawn, test, folder, seed=seed)[1]
    if name == "banking77":
        yield "600 with no model", train(lockstep.select(pile, 600, seed=seed), test, folder, seed=seed)[1]
    rows = lockstep.select(pile, 300, seed=seed)
    run, score = train(rows, test, folder, seed=seed)
    yield "300 with no model", score
    for _ in range(2):
        rows += lockstep.select(pile, 150, run_dir=run, seed=seed)
        run, score = train(rows, test, folder, seed=seed)
    yield "300, 150 and 150", score


def methods(data: Path, name: str, seed: int, folder: Path) -> Scores:
    everything = read(data, name)
    rows = [everything[at] for at in np.random.default_rng(seed).permutation(len(everything))]
    held = len(rows) // 4
    test, pile, count = rows[:held], rows[held:], 300
    keys: dict[str, Any] = {"seed": seed}
    if name != "banking77":
        keys |= {"model": "tiny", "kind": {"slots": "tagging", "spans": "spans", "slot_types": "multilabel"}[name]}
    if name == "slot_types":  # its thresholds are fitted on rows of their own
        keys |= {"val": pile[-500:], "trainer": {"max_epochs": 20, "check_val_every_n_epoch": None}}
    first = (
        lockstep.select(pile, count, seed=seed, trainer={"precision": "32-true"})
        if "kind" not in keys
        else pile[:count]
    )
    run, _ = train(first, test, folder, **keys)
    with mock.patch("lockstep.addons.select.command.chosen_rows", side_effect=lambda rows, *_: range(len(rows))) as spy:
        pool = lockstep.select(pile, count, run_dir=run, seed=seed, trainer={"precision": "32-true"})
    vectors, errors, *_ = spy.call_args.args
    doubted = np.argsort(-errors, kind="stable")
    ways = {
        "at random": lambda: range(count),
        "coverage": lambda: chosen_rows(vectors, 0 * errors, count, seed),
        "most doubted": lambda: doubted[:count],
        "coverage, weighted by doubt": lambda: chosen_rows(vectors, errors, count, seed),
    }
    for way, chosen in ways.items():
        yield way, train(first + [pool[at] for at in chosen()], test, folder, **keys)[1]


def scale(data: Path, rows: int, folder: Path) -> None:
    texts = pd.read_csv(data / "banking77" / "train.csv").text.sample(rows, replace=True, random_state=0)
    table = pd.DataFrame({"id": range(rows), "text": [f"{text} ({at})" for at, text in enumerate(texts)]})
    table.to_csv(folder / "pile.csv", index=False)
    keys = [f"input={folder / 'pile.csv'}", f"output={folder / 'chosen.csv'}", "rows=300", "model=tiny"]
    cost = measure([sys.executable, "-m", "lockstep", "select", *keys])
    print(f"{rows:,} rows: {cost.seconds:.0f} s, {cost.peak_mb:,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["rounds", "methods", "scale"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    parser.add_argument("--sets", nargs="+", default=["banking77"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for rows in options.rows if options.part == "scale" else ():
        with tempfile.TemporaryDirectory() as folder:
            scale(options.data, rows, Path(folder))
    for name in options.sets if options.part != "scale" else ():
        scores = defaultdict(list)
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                part = rounds if options.part == "rounds" else methods
                for way, score in part(options.data, name, seed, Path(folder)):
                    scores[way].append(score)
                    print(f"> {name}, seed {seed}, {way}: {score:.4f}", flush=True)
        for way, own in scores.items():
            print(f"| {name} | {way} | {fmean(own):.3f} | {', '.join(f'{each:.3f}' for each in own)} |", flush=True)


if __name__ == "__main__":
    main()
