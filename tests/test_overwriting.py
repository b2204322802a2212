"""No command writes over a user's data, a run or a model."""

import json
import shutil

import pytest

from lockstep.commands import evaluate, export, predict
from lockstep.config.arguments import parse
from lockstep.errors import InputError
from tests.support import corpus


@pytest.fixture(scope="module")
def project(lockstep, tmp_path_factory):
    """A run in `run/`, whose sets are a glob, a list and a named set, relative to the project."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "data").mkdir()
    for name in ("part-1", "part-2", "dev", "held"):
        corpus.write_rows(folder / "data" / f"{name}.jsonl", corpus.rows("colour", "train"))
    sets = ["train=data/part-*.jsonl", "val=[data/dev.jsonl]", "test={held:data/held.jsonl}"]
    options = [lockstep.tasks("colour"), f"data.root={folder}", *(f"tasks.colour.{each}" for each in sets)]
    lockstep.train(*options, "trainer.max_steps=2", run_dir=folder / "run")
    shutil.copytree(folder / "run", folder / "other")
    shutil.copytree(folder / "run" / "model", folder / "bare")
    (folder / "to-data").symlink_to(folder / "data" / "dev.jsonl")
    (folder / "to-run").symlink_to(folder / "run")
    return folder


def run(command, *words):
    return command.run(parse([str(word) for word in words], command.__name__, ""))


@pytest.mark.parametrize("command", [predict, evaluate])
@pytest.mark.parametrize(
    "output",
    [
        *("data/part-2.jsonl", "data/dev.jsonl", "data/held.jsonl", "to-data", "data/../data/dev.jsonl"),
        *("run/metrics.json", "run/config.yaml", "run/provenance.json", "run/train.log", "run/checkpoints/last.ckpt"),
        *("run/model/tasks.json", "to-run/audit.json", "other/metrics.json", "bare/tokenizer.json"),
    ],
)
def test_an_output_may_not_be_data_or_part_of_a_run(project, command, output):
    before = (project / output).read_bytes()
    typed = ["text=red"] * (command is predict)
    with pytest.raises(InputError, match=r"^output: .* (a task's data|part of the run or model)"):
        run(command, f"run_dir={project / 'run'}", f"output={project / output}", "tasks.colour.val=null", *typed)
    assert (project / output).read_bytes() == before


@pytest.mark.parametrize("output", ["run/model", "run/checkpoints", "bare", "data/dev.jsonl"])
def test_export_may_not_write_into_a_model(project, output):
    with pytest.raises(InputError, match=r"^output: "):
        run(export, f"run_dir={project / 'run'}", f"output={project / output}")


def test_a_new_name_in_the_runs_folder_may_be_written_again(lockstep, project):
    output = project / "run" / "scores.json"
    output.write_text("earlier")
    lockstep.run("evaluate", f"output={output}", run_dir=project / "run")
    assert json.loads(output.read_text())["val"] == json.loads((project / "run" / "metrics.json").read_text())["val"]
