"""python tests/stored/make.py RELEASE SOURCE: store what the release whose checkout is SOURCE writes.

It works in /tmp/project, so that the stored files name no folder of yours.
"""

import json
import multiprocessing
import os
import re
import shutil
import sys
from pathlib import Path

from runs import INPUTS, RUNS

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


def write_predictions(model_dir, folder):
    import lockstep

    model, tasks = lockstep.load(model_dir), json.loads(Path(model_dir, "tasks.json").read_text())["tasks"]
    answers = {name: model.predict(name, inputs) for name, inputs in INPUTS.items() if name in tasks}
    Path(folder, "predictions.json").write_text(json.dumps(answers, indent=1) + "\n")


def write_examples(source, folder):
    """The code blocks of the README and of each page of the docs, and the notebooks' code."""
    folder.mkdir(parents=True)
    for page in (source / "README.md", *source.glob("docs/*.md")):
        if blocks := re.findall(r"```(?:python|bash|console|yaml)\n.*?```\n", page.read_text(), re.DOTALL):
            (folder / page.name).write_text("\n".join(blocks))
    for notebook in source.glob("notebooks/*.ipynb"):
        cells = [
            "".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"
        ]
        (folder / f"{notebook.stem}.json").write_text(json.dumps(cells, indent=1) + "\n")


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
    from lockstep.model.optimizer import cosine

    from lockstep.commands.cli import main

    in_a_process(own_trainer.with_run_folder, "release_2/own_trainer/finished")
    in_a_process(own_trainer.with_run_folder, "release_2/own_trainer/interrupted", True, code=143)
    in_a_process(own_trainer.with_stock_checkpoints, "release_2/stock_checkpoint", cosine)
    in_a_process(
        main, ["export", "run_dir=release_2/all_kinds/finished", "format=onnx", "output=release_2/onnx/export"]
    )
    in_a_process(write_predictions, "release_2/onnx/export", "release_2/onnx")
    for run in ("own_trainer", "update"):
        shutil.rmtree(f"release_2/{run}/finished/checkpoints")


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
        write_examples(source, Path(release, "examples"))
        write_runs(release)
        if number == "2":
            write_the_rest_of_release_2()
        shutil.rmtree(STORED)
        shutil.copytree(WORK, STORED, ignore=shutil.ignore_patterns(*LEFT_OUT))
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main(*sys.argv[1:])
