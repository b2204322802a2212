"""python tests/stored/make.py RELEASE SOURCE: store what the release whose checkout is SOURCE writes.

It works in /tmp/project, so that the stored files name no folder of yours.
"""

import json
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

from runs import FOLDS, INPUTS, RUNS

STORED = Path(__file__).resolve().parent / "project"
WORK = Path("/tmp/project")
LEFT_OUT = ("report.html", "tensorboard", "csv", "*.log", ".lock", "cache", "step-*08.ckpt", "step-*16.ckpt")
LEFT_OUT += ("step-*30.ckpt",)


def in_a_process(function, *arguments, code=0, probe="none -1 0"):
    os.environ["PROBE"] = probe
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == code, (arguments, process.exitcode)


def write_inputs():
    """The encoder, the data and the task files, with the generators of release 2's tests."""
    from tests.support import corpus, encoders, search

    data, tasks = Path("data"), Path("tasks")
    data.mkdir()
    tasks.mkdir()
    encoders.build("bert", "bert")
    corpus.write(data)
    search.write(data)
    for name in ("all.yaml", "colour.yaml", "search.yaml"):
        (data / name).rename(tasks / name)
    for file in data.glob("*.yaml"):
        file.unlink()

    corpus.VAL_ROWS = 60  # enough to calibrate on
    for name in ("colour", "colours"):
        corpus.write_rows(data / f"{name}.val.jsonl", corpus.rows(name, "val"))
    corpus.VAL_ROWS = 10

    topic = {"kind": "classification", "label": "topic", "max_length": 16}
    for split in ("train", "val"):
        rows = [
            {"text": " ".join(row["text"]), "slots": " ".join(row["label"]), "topic": corpus.COLOURS[i % 3]}
            for i, row in enumerate(corpus.rows("places", split))
        ]
        topic[split] = str(corpus.write_rows(data / f"topic.{split}.jsonl", rows))
    slots = {"kind": "tagging", "joins": "topic", "label": "slots"}
    corpus.write_tasks(tasks / "joined.yaml", {"topic": topic, "slots": slots})


def write_inputs_of_release_3():
    """Entities and links, texts that are cut inside words, and a classifier that abstains and then gains a class."""
    import random

    from tests.support import corpus

    def linked(rng, i):
        colour, place = corpus.COLOURS[i % 3], rng.choice(corpus.PLACES)
        text = f"{corpus.sentence(rng)} {colour}s near {place}"
        entities = [
            {"id": 1, "label": "COL", "start": text.index(colour), "end": text.index(colour) + len(colour)},
            {"id": 2, "label": "LOC", "start": len(text) - len(place), "end": len(text)},
        ]
        return {"text": text, "entities": entities, "relations": [{"from_id": 1, "to_id": 2, "type": "at"}]}

    rng = random.Random(3)
    corpus.write_rows(Path("data/linked.jsonl"), [linked(rng, i) for i in range(24)])
    corpus.write_rows(Path("data/hues.jsonl"), [corpus.classification(rng, i) for i in range(130)])
    new_hues = [{"text": corpus.sentence(rng, word), "label": word} for word in ["red", "oslo"] * 8]
    corpus.write_rows(Path("data/new_hues.jsonl"), new_hues)
    marked = {"train": "data/linked.jsonl", "val": 0.25}
    options = {"prototypes": True, "abstain": 0.5}
    tasks = {
        "things": {"kind": "spans", "options": {"threshold": 0.05}, **marked},
        "links": {"kind": "relations", "joins": "things", "options": {"threshold": 0.05}},
        "stems": {"kind": "tagging", "label": "entities", **marked},
        "hue": {"kind": "classification", "train": "data/hues.jsonl", "val": 0.5, "options": options},
    }
    corpus.write_tasks(Path("tasks/marks.yaml"), tasks)
    new_hue = {"kind": "classification", "train": "data/new_hues.jsonl", "val": 0.25}
    corpus.write_tasks(Path("tasks/new_hue.yaml"), {"hue": new_hue})
    files = {"colours": "multilabel", "places": "tagging"}
    folded = {name: {"kind": kind, "train": f"data/{name}.train.jsonl"} for name, kind in files.items()}
    folded["links"] = {"kind": "relations", "train": "data/linked.jsonl"}
    corpus.write_tasks(Path("tasks/folded.yaml"), folded)


def write_predictions(model_dir, folder):
    import lockstep

    model, tasks = lockstep.load(model_dir), json.loads(Path(model_dir, "tasks.json").read_text())["tasks"]
    answers = {name: model.predict(name, inputs) for name, inputs in INPUTS.items() if name in tasks}
    Path(folder, "predictions.json").write_text(json.dumps(answers, indent=1) + "\n")


def write_runs(release):
    from lockstep.commands.cli import main

    for name, (settings, probe) in RUNS.items():
        if not name.startswith(release):
            continue
        in_a_process(main, ["train", *settings, f"run_dir={name}/interrupted"], code=143, probe=probe)
        if name != "release_1/default_dropout":  # release 1 drew its dropout differently, so no weights can match
            in_a_process(main, ["train", *settings, f"run_dir={name}/finished"])
            in_a_process(write_predictions, f"{name}/finished/model", name)


def write_the_rest_of_release_2():
    import own_trainer

    from lockstep.commands.cli import main
    from lockstep.model.optimizer import cosine

    in_a_process(own_trainer.with_run_folder, "release_2/own_trainer/finished")
    in_a_process(own_trainer.with_run_folder, "release_2/own_trainer/interrupted", True, code=143)
    in_a_process(own_trainer.with_stock_checkpoints, "release_2/stock_checkpoint", cosine)
    in_a_process(
        main, ["export", "run_dir=release_2/all_kinds/finished", "format=onnx", "output=release_2/onnx/export"]
    )
    in_a_process(write_predictions, "release_2/onnx/export", "release_2/onnx")
    for run in ("own_trainer", "update"):
        shutil.rmtree(f"release_2/{run}/finished/checkpoints")


def write_the_rest_of_release_3():
    from lockstep.commands.cli import main

    in_a_process(
        main, ["export", "run_dir=release_3/all_kinds/finished", "format=onnx", "output=release_3/onnx/export"]
    )
    in_a_process(write_predictions, "release_3/onnx/export", "release_3/onnx")
    # A cross-validation that was killed between its two folds.
    in_a_process(main, ["train", *FOLDS, "run_dir=release_3/folds/interrupted"])
    folds = Path("release_3/folds/interrupted")
    (folds / "metrics.json").rename(folds.with_name("metrics.json"))
    (folds / "suspects.csv").rename(folds.with_name("suspects.csv"))
    for folder in ("fold-1", "predictions", "fold-0/checkpoints"):
        shutil.rmtree(folds / folder)
    for run in ("all_kinds", "update"):
        shutil.rmtree(f"release_3/{run}/finished/checkpoints")
        shutil.rmtree(f"release_3/{run}/finished/predictions")


def main(number, source):
    release, source = f"release_{number}", Path(source).resolve()
    sys.path[:0] = [str(source / "src"), str(source)]
    os.environ.update(OMP_NUM_THREADS="1", LOCKSTEP_CACHE="cache")
    STORED.mkdir(exist_ok=True)
    shutil.copytree(STORED, WORK, ignore=shutil.ignore_patterns(release))
    try:
        os.chdir(WORK)
        import lightning  # noqa: F401 (once, for all forks)
        import transformers.models.bert.modeling_bert  # noqa: F401

        if not Path("bert").exists():
            in_a_process(write_inputs)
        if number == "3":
            in_a_process(write_inputs_of_release_3)
        write_runs(release)
        if number == "2":
            write_the_rest_of_release_2()
        if number == "3":
            write_the_rest_of_release_3()
        shutil.rmtree(STORED)
        shutil.copytree(WORK, STORED, ignore=shutil.ignore_patterns(*LEFT_OUT))
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main(*sys.argv[1:])
