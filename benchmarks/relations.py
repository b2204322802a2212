"""`kind: relations` on CoNLL04's test file, by a count of this script's own beside the one in `metrics.json`.

  python -m benchmarks.relations --data data [--seeds 0 1 2]    trains the tiny encoder, with the entities given
  python -m benchmarks.relations --data data --run RUN          counts for a run of experiment=conll04

A link is right if its type is, and the offsets and types of both its ends.
"""

import argparse
import json
import tempfile
from pathlib import Path

import lockstep


def micro_f1(found: set, true: set) -> float:
    return 2 * len(found & true) / (len(found) + len(true))


def span_of(entity: dict) -> tuple[int, int, str]:
    return entity["start"], entity["end"], entity["label"]


def counted(run: Path, rows: list[dict]) -> dict[str, float]:
    """The F1 of each of the run's tasks."""
    true: dict[str, set] = {"entities": set(), "relations": set()}
    found: dict[str, set] = {"entities": set(), "relations": set()}
    model = lockstep.load(run)
    for number, (row, results) in enumerate(zip(rows, model.predict_all(rows), strict=True)):
        spans = {each["id"]: (each["start_offset"], each["end_offset"], each["label"]) for each in row["entities"]}
        true["entities"] |= {(number, span) for span in spans.values()}
        for link in row["relations"]:
            true["relations"].add((number, spans[link["from_id"]], spans[link["to_id"]], link["type"]))
        for link in results["relations"]["relations"]:
            found["relations"].add((number, span_of(link["head"]), span_of(link["tail"]), link["label"]))
        if "entities" in results:
            found["entities"] |= {(number, span_of(each)) for each in results["entities"]["entities"]}
    return {task: micro_f1(found[task], true[task]) for task in model.tasks}


def table_rows(name: str, run: Path, test: Path) -> list[str]:
    own = json.loads((run / "metrics.json").read_text())["test"]
    scores = counted(run, [json.loads(line) for line in test.read_text(encoding="utf-8").splitlines()])
    return [f"| {name} | {task} | {f1:.4f} | {own[task]['f1']:.4f} |" for task, f1 in scores.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds conll04/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--run", type=Path, help="a finished run, in place of training")
    options = parser.parse_args()
    train, test = (options.data.resolve() / "conll04" / f"{split}.jsonl" for split in ("train", "test"))
    lines = table_rows(options.run.name, options.run, test) if options.run else []
    for seed in () if options.run else options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            tasks = {"relations": {"kind": "relations", "train": str(train), "test": str(test)}}
            keys = {"model": "tiny", "data": {"batch_size": 16}, "trainer": {"max_epochs": 10}}
            run = lockstep.train(tasks, seed=seed, run_dir=f"{scratch}/run", **keys)
            lines += table_rows(f"seed {seed}", run.dir, test)
    print("| Run | Task | F1 | F1 in metrics.json |", "| --- | --- | ---: | ---: |", *lines, sep="\n")


if __name__ == "__main__":
    main()
