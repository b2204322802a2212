"""No command writes over a user's data, a run or a model, and a moved project is followed."""

import importlib
import json
import shutil
from contextlib import ExitStack

import pytest

from lockstep import registry
from lockstep.config.arguments import parse, setting
from lockstep.errors import InputError
from lockstep.storage import run_folder
from tests.support import corpus
from tests.support.needs import with_addon

SETS = {"train": "data/part-*.jsonl", "val": "data/dev.jsonl"}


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
    module = importlib.import_module(registry.entries("commands")[command])
    return module.run(parse([str(word) for word in words], command, ""))


@pytest.mark.parametrize("command", [with_addon(name, name) for name in ("predict", "evaluate")])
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
    typed = "text=red" if command == "predict" else "tasks.colour.val=null"
    with pytest.raises(InputError, match=r"^output: .* (a task's data|part of the run or model)"):
        run(command, f"run_dir={project / 'run'}", f"output={project / output}", typed)
    assert (project / output).read_bytes() == before


@pytest.mark.addon("export")
@pytest.mark.parametrize("output", ["run/model", "run/checkpoints", "bare", "data/dev.jsonl"])
def test_export_may_not_write_into_a_model(project, output):
    with pytest.raises(InputError, match=r"^output: "):
        run("export", f"run_dir={project / 'run'}", f"output={project / output}")


@pytest.mark.addon("evaluate")
def test_a_new_name_in_the_runs_folder_may_be_written_again(lockstep, project):
    output = project / "run" / "scores.json"
    output.write_text("earlier")
    lockstep.run("evaluate", f"output={output}", run_dir=project / "run")
    assert json.loads(output.read_text())["val"] == json.loads((project / "run" / "metrics.json").read_text())["val"]


@pytest.mark.parametrize(
    "record",
    [
        *(b"", b'{"format": 1, "vers', b"\xff\x00", b"[]", b'{"tool": "other"}', b'{"identity": {}}'),
        b'{"format": 1, "versions": {"other": "1"}, "identity": {}}',
        b'{"format": 1, "versions": 2, "identity": "me"}',
    ],
)
def test_a_folder_with_a_foreign_or_damaged_record_is_left_alone(tmp_path, record):
    files = {"provenance.json": record, "config.yaml": b"mine: 1", "train.log": b"mine"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with ExitStack() as held, pytest.raises(InputError, match=r"^run_dir: .*provenance\.json .*another folder"):
        run_folder.claim(tmp_path, {}, held)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == files


@pytest.mark.addon("compare")
def test_compare_keeps_a_foreign_comparison_and_stays_out_of_a_model(lockstep, project, tmp_path):
    (tmp_path / "comparison.json").write_text('{"mine": 1}')
    for folder, message in ((tmp_path, "is no comparison"), (project / "run" / "model", "part of the run or model")):
        with pytest.raises(InputError, match=message):
            run("compare", *lockstep.defaults, f"run_dir={folder}")


@pytest.mark.addon("evaluate")
@pytest.mark.parametrize("absolute", [False, True])
def test_a_moved_project_still_evaluates(lockstep, project, tmp_path, absolute):
    old, new = tmp_path / "old ${x}", tmp_path / "deeper" / "new"
    shutil.copytree(project / "data", old / "data")
    sets = [setting(f"tasks.colour.{key}", old / path if absolute else path) for key, path in SETS.items()]
    trained = lockstep.train(lockstep.tasks("colour"), *sets, "trainer.max_steps=2", run_dir="outputs/a", cwd=old)
    new.parent.mkdir()
    trained.dir = shutil.move(old, new) / "outputs" / "a"
    lockstep.run("evaluate", "output=scores.json", run_dir=trained.dir, cwd=tmp_path)
    assert json.loads((tmp_path / "scores.json").read_text())["val"] == trained.metrics["val"]
    with pytest.raises(InputError, match="a task's data"):
        run("evaluate", f"run_dir={trained.dir}", f"output={new / 'data' / 'part-1.jsonl'}")


@pytest.mark.addon("saved_runs")
def test_a_run_that_moved_alone_reads_its_own_data_and_not_its_new_neighbours(project, tmp_path):
    from lockstep.addons.saved_runs.recorded import recorded_settings

    for name in ("run", "data"):
        shutil.copytree(project / name, tmp_path / name)
    assert recorded_settings(tmp_path / "run" / "model")["data"]["root"] == str(project)


@pytest.mark.addon("saved_runs")
def test_a_move_is_reported_once(project, tmp_path, caplog):
    from lockstep.addons.saved_runs.recorded import recorded_settings

    for name in ("run", "data"):
        shutil.copytree(project / name, tmp_path / name)
    config = tmp_path / "run" / "config.yaml"
    config.write_text(config.read_text().replace(str(project), str(tmp_path / "gone")))
    for _ in range(2):
        assert recorded_settings(tmp_path / "run" / "model")["data"]["root"] == str(tmp_path)
    assert caplog.text.count("the run has moved") == 1
