"""Add WNUT-17 to a Banking77 model, add classes, intents or a label that old rows may have, and measure LoRA.

  python -m benchmarks.updating keep --data data --folder outputs/keep model=tiny
  python -m benchmarks.updating labels --data data --folder outputs/labels model=tiny
  python -m benchmarks.updating joined --data data --folder outputs/joined model=tiny
  python -m benchmarks.updating unmarked --data data --folder outputs/unmarked model=tiny
  python -m benchmarks.updating lora --data data --folder outputs/lora

Further key=value arguments go to every run. Finished runs in the folder are reused.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

import pandas as pd

from benchmarks.measuring import TRAIN, measure

BANKING = ["experiment=three", "~tasks.ner", "~tasks.similarity", "trainer.max_steps=null", "model=minilm"]
WNUT = ["experiment=three", "~tasks.intent", "~tasks.similarity", "trainer.max_steps=null", "model=minilm"]
UPDATES = {
    "frozen encoder": ["model.freeze=true"],
    "no protection": ["protection.rehearse=false", "protection.weight=0"],
    "protected, without Banking77's texts": ["protection.rehearse=false"],
    "protected, with them": [],
}
LATER = {"multilabel": "gratitude", "tagging": "Peop", "spans": "Peop", "relations": "Work_For"}


def train(options: argparse.Namespace, name: str, *words: str):
    run = options.folder.absolute() / name
    common = [f"data.root={options.data.absolute()}", "trainer.check_val_every_n_epoch=null", f"run_dir={run}"]
    cost = measure([*TRAIN, *words, *common, *options.overrides])
    return run, json.loads((run / "metrics.json").read_text()).get("val"), cost


def keep(options: argparse.Namespace) -> None:
    first, scores, _ = train(options, "first", *BANKING)
    print("| | Banking77 accuracy | WNUT-17 F1 |\n| --- | ---: | ---: |")
    print(f"| before | {scores['intent']['accuracy']:.4f} | |")
    for number, (name, words) in enumerate(UPDATES.items()):
        update = [*WNUT, f"init_from={first}", "keep_tasks=true", *words]
        runs = [train(options, f"update-{number}-{seed}", *update, f"seed={seed}")[1] for seed in range(3)]
        old, new = fmean(run["intent"]["accuracy"] for run in runs), fmean(run["ner"]["f1"] for run in runs)
        print(f"| {name} | {old:.4f} | {new:.4f} |", flush=True)


def labels(options: argparse.Namespace) -> None:
    """Every eighth class, from the one with the number `--first`, comes later and from a file of its own."""
    options.folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for split in ("train", "test"):
        rows = pd.read_csv(options.data / "banking77" / f"{split}.csv")
        is_new = rows["category"].isin(sorted(set(rows["category"]))[options.first :: 8])
        for age, part in (("old", rows[~is_new]), ("new", rows[is_new])):
            files[age, split] = options.folder.absolute() / f"{age}-{split}.csv"
            part.to_csv(files[age, split], index=False)

    def on(age: str) -> list[str]:
        sets = [f"tasks.intent.{split}={files[age, split]}" for split in ("train", "test")]
        return [*BANKING, *sets, "tasks.intent.val=null"]

    first, *_ = train(options, "first", *on("old"))
    before = json.loads((first / "metrics.json").read_text())["test"]["intent"]["accuracy"]
    print(f"| | Old classes | New classes |\n| --- | ---: | ---: |\n| before | {before:.4f} | |")
    for number, (name, words) in enumerate({"with the old rows": [], "without": ["protection.rehearse=false"]}.items()):
        run, *_ = train(options, f"update-{number}", *on("new"), f"init_from={first}", "keep_tasks=true", *words)
        scores = json.loads((run / "metrics.json").read_text())["test"]
        print(
            f"| {name} | {scores['intent/earlier']['accuracy']:.4f} | {scores['intent']['accuracy']:.4f} |", flush=True
        )


def joined(options: argparse.Namespace) -> None:
    """SNIPS' intents and slots as joined tasks. Two intents, from the one with the number `--first`, come later."""
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for split, name in (("train", "train"), ("test", "validate")):
        rows = pd.read_json(options.data / "snips_spans" / f"{name}.jsonl", lines=True).sample(frac=1, random_state=0)
        is_new = rows["intent"].isin(sorted(set(rows["intent"]))[options.first :][:2])
        for age, part in (("old", rows[~is_new]), ("new", rows[is_new]), ("all", rows)):
            part.to_json(folder / f"{age}-{split}.jsonl", orient="records", lines=True)

    def scores(name: str, age: str, *words: str, tasks: tuple[str, ...] = ("intent", "slots")) -> dict:
        sets = {split: str(folder / f"{age}-{split}.jsonl") for split in ("train", "test")}
        keys = {
            "intent": {"kind": "classification", "text": "text", "label": "intent"} | sets,
            "slots": {"kind": "spans", "label": "label", "joins": "intent"},
        }
        (folder / f"{name}.yaml").write_text(json.dumps({"tasks": {task: keys[task] for task in tasks}}))
        run, *_ = train(options, name, f"task={folder / name}.yaml", *words)
        return json.loads((run / "metrics.json").read_text())["test"]

    def show(name: str, found: dict, *sets: str | None) -> None:
        cells = (f"{found[each]['f1' if 'slots' in each else 'accuracy']:.3f}" if each else "" for each in sets)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print("| | Old intents | Old slots | New intents | New slots |\n| --- | ---: | ---: | ---: | ---: |")
    show("before", scores("first", "old"), "intent", "slots", None, None)
    update = [f"init_from={folder / 'first'}", "keep_tasks=true"]
    scores("teacher", "all", tasks=("intent",))
    for name, words in {
        "joined": [],
        "streamed": ["tasks.intent.streaming=true"],
        "taught": [f"tasks.intent.teacher={folder / 'teacher'}"],
    }.items():
        show(name, scores(name, "new", *update, *words), "intent/earlier", "slots/earlier", "intent", "slots")
    show("slots kept", scores("kept", "new", *update, tasks=("intent",)), "intent/earlier", "slots", "intent", None)


def marked_rows(data: Path, kind: str, split: str) -> list[dict]:
    """Rows with a `text`, and a `label` that lists names, or marks that end in their type."""
    if kind == "multilabel":
        names = (data / "goemotions" / "emotions.txt").read_text().split()
        rows = pd.read_csv(data / "goemotions" / f"{split}.tsv", sep="\t", header=None, dtype=str, nrows=4000).values
        return [{"text": text, "label": [names[int(n)] for n in numbers.split(",")]} for text, numbers, _ in rows]
    rows = pd.read_json(data / "conll04" / f"{split}.jsonl", lines=True).to_dict("records")
    if kind == "relations":
        return [{"text": row["text"], "entities": row["entities"], "label": row["relations"]} for row in rows]
    spans = [[[each["start_offset"], each["end_offset"], each["label"]] for each in row["entities"]] for row in rows]
    return [{"text": row["text"], "label": own} for row, own in zip(rows, spans, strict=True)]


def type_of(mark) -> str:
    return mark if isinstance(mark, str) else mark["type"] if isinstance(mark, dict) else mark[2]


def unmarked(options: argparse.Namespace) -> None:
    """Four fifths of the rows come first, with one label unmarked. It gives the F1 of that label and of the others."""
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)

    def run_on(name: str, kind: str, sets: dict[str, list[dict]], *words: str) -> Path:
        keys = {"kind": kind, "text": "text", "label": "label", "batch_size": 32 if kind == "multilabel" else 8}
        for split, rows in sets.items():
            keys[split] = str(folder / f"{name}-{split}.jsonl")
            pd.DataFrame(rows).to_json(keys[split], orient="records", lines=True)
        (folder / f"{name}.yaml").write_text(json.dumps({"tasks": {"marks": keys}}))
        return train(options, name, f"task={folder / name}.yaml", *words)[0]

    print("| Kind | Weight | New label | Old labels |\n| --- | ---: | ---: | ---: |")
    for kind, new in LATER.items():
        rows, name = marked_rows(options.data, kind, "train"), f"{kind}-{new}-unmarked"
        random.Random(0).shuffle(rows)
        later, rest = rows[: len(rows) // 5], rows[len(rows) // 5 :]
        hidden = [row | {"label": [mark for mark in row["label"] if type_of(mark) != new]} for row in rest]
        update = [f"init_from={run_on(name, kind, {'train': hidden})}", "keep_tasks=true"]
        sets = {"train": later, "test": marked_rows(options.data, kind, "dev")}
        for weight in options.weights:
            run = run_on(f"{name}-{weight}", kind, sets, *update, f"protection.unmarked_weight={weight}")
            scores = json.loads((run / "metrics.json").read_text())["labels"]["test"]["marks"]
            f1, supports = zip(
                *((each["f1"], each["support"]) for label, each in scores.items() if label != new), strict=True
            )
            print(f"| {kind} | {weight} | {scores[new]['f1']:.3f} | {fmean(f1, supports):.3f} |", flush=True)


def lora(options: argparse.Namespace) -> None:
    print("| | Accuracy | Training | Peak memory | Checkpoint |\n| --- | ---: | ---: | ---: | ---: |")
    for name, rank in (("full", "null"), ("LoRA, rank 8", 8)):
        run, scores, cost = train(options, f"rank-{rank}", *BANKING, f"model.lora.rank={rank}")
        seconds = json.loads((run / "audit.json").read_text())["train_s"]
        size = (run / "checkpoints" / "last.ckpt").stat().st_size / 2**20
        costs = f"{seconds:.0f} s | {cost.peak_mb:,.0f} MB | {size:.0f} MB"
        print(f"| {name} | {scores['intent']['accuracy']:.4f} | {costs} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["keep", "labels", "joined", "unmarked", "lora"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder of banking77/, conll04/ and the other sets"
    )
    parser.add_argument("--folder", type=Path, required=True, help="where the runs are kept")
    parser.add_argument("--first", type=int, default=0, help="for labels and joined: the first class that comes later")
    parser.add_argument("--weights", nargs="+", default=["1", "0.02"], help="for unmarked")
    options = parser.parse_intermixed_args()
    {"keep": keep, "labels": labels, "joined": joined, "unmarked": unmarked, "lora": lora}[options.what](options)


if __name__ == "__main__":
    main()
