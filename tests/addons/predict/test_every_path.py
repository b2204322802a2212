"""`Trainer.predict`, `lockstep.load`, `predict`, the ONNX export and `serve` give the same results, for every kind."""

import json

import pytest

import lockstep as package
from lockstep.tasks.kinds import KINDS
from tests.support import corpus
from tests.support.commands import ROOT
from tests.support.own_trainer import trainer_of
from tests.support.results import approximately
from tests.support.serving import ask, serving

PROJECT = ROOT / "tests" / "stored" / "project"
FILES = ",".join(str(PROJECT / "tasks" / f"{name}.yaml") for name in ("all", "search", "joined", "marks"))
SETTINGS = (f"task=[{FILES}]", f"data.root={PROJECT}", "mixing=round_robin", "model.dropout=0", "optim.lr=5e-3")
SETTINGS += ("optim.head_lr_factor=3", "trainer.max_steps=300")

LONG = "the [MASK] red cat walks near new paris, " * 8  # most tasks read it in windows, and `topic` cuts it
TEXTS = ["old dog reds near oslo", "", "see (new lima)? the green [MASK]", LONG, "?", "very blue cats near paris"]
# The tasks that are asked, and their rows.
QUESTIONS = [
    (
        ["cloze", "colour", "colours", "flow", "hue", "links", "places", "slots", "stems", "things", "topic"],
        [{"text": text} for text in TEXTS],
    ),
    (["amount", "pair"], [{"a": text and "very old dog", "b": text} for text in TEXTS]),
    (["where"], [{"question": "where is?", "context": text} for text in TEXTS]),
    (["search"], [{"q": text} for text in TEXTS]),
    (["rerank"], [{"q": text, "c": ["a red cat", "oslo", text]} for text in TEXTS]),
    (["choose"], [{"q": "a dog", "a": text, "b": text and "very", "c": text and "old cat"} for text in TEXTS]),
]
ROWS = {name: rows for names, rows in QUESTIONS for name in names}


def by_task(answer):
    """Each task's results, from a function that gives `{task: result}` for each of some tasks' rows."""
    answered = [(names, answer(names, rows)) for names, rows in QUESTIONS]
    return {name: [each[name] for each in results] for names, results in answered for name in names}


def from_trainer(lockstep, run, model):
    data = package.MultiTaskDataModule(lockstep.settings(*SETTINGS, f"init_from={run.dir}"), predict=ROWS)
    for name, task in data.tasks.items():  # `init_from` gives only the weights
        task.calibration = model.network.tasks[name].calibration
    trainer, found = trainer_of(lockstep.new_folder(), precision="32-true"), {name: [] for name in ROWS}
    for batch in trainer.predict(package.MultiTaskModule(data), datamodule=data):
        for result in batch:
            own = found[result.pop("task")]
            own.append(result)
            assert result.pop("line") == len(own)
    return found


def from_command(lockstep, run, folder):
    def answer(_, rows):
        file, output = corpus.write_rows(folder / "in.jsonl", rows), folder / "out.jsonl"
        lockstep.run("predict", f"input={file}", f"output={output}", run_dir=run.dir)
        return [json.loads(line)["tasks"] for line in output.read_text().splitlines()]

    return by_task(answer)


def from_server(lockstep, run):
    with serving(lockstep, run) as port:
        return by_task(lambda names, rows: ask(port, {"inputs": rows, "tasks": names})[1])


def from_python(model):
    return by_task(lambda names, rows: model.predict_all(rows, names))


def as_json(results):
    """Python gets an embedding as an array."""
    return json.loads(json.dumps(results, default=lambda array: array.tolist()))


@pytest.mark.addon("export", "multilabel", "qa", "relations", "search", "serve")
@pytest.mark.onnx
@pytest.mark.serve
@pytest.mark.filterwarnings("ignore")
def test_every_path_gives_the_same_result_for_every_kind(lockstep, tmp_path):
    run = lockstep.train(*SETTINGS)
    model = package.load(run.dir)
    tasks = model.network.tasks
    assert tasks.keys() == ROWS.keys() and {task.spec.kind for task in tasks.values()} == KINDS.keys()
    expected = as_json({name: model.predict(name, rows) for name, rows in ROWS.items()})

    # The results have all that a path could lose.
    assert tasks["colour"].calibration.temperature != 1 and tasks["colours"].calibration.thresholds
    assert all(results[1]["empty"] for results in expected.values()) and expected["topic"][3]["truncated"]
    assert {each["abstained"] for each in expected["hue"] if "empty" not in each} == {False, True}
    assert all(any(each["entities"] for each in expected[name]) for name in ("places", "slots", "stems"))
    assert all(any(each["prediction"] for each in results) for results in expected.values())

    assert as_json(from_python(model)) == approximately(expected)
    assert as_json(from_trainer(lockstep, run, model)) == approximately(expected)
    assert from_command(lockstep, run, tmp_path) == approximately(expected)
    assert from_server(lockstep, run) == approximately(expected)

    export = lockstep.run("export", "format=onnx", f"output={tmp_path / 'onnx'}", run_dir=run.dir)
    export.dir = tmp_path / "onnx"
    assert as_json(from_python(package.load(export.dir))) == approximately(expected, 1e-4)
    assert from_server(lockstep, export) == approximately(expected, 1e-4)
