"""The examples that earlier releases printed in their README, docs and notebooks still run."""

import csv
import json
import re
import shlex
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import lockstep as package
from tests.project.test_notebooks import code_of
from tests.support import corpus
from tests.support.commands import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")

STORED = Path(__file__).with_name("project")
PAGES = STORED / "release_2" / "examples"
COMMAND = re.compile(r"^(?:\$ )?(?:python -m src\.(\w+)|sbatch .*\.sbatch) (.*)", re.MULTILINE)
EXTRA_OF_WORD = {"cluster=slurm": "submitit", "optuna": "optuna", "format=onnx": "onnx"}


def blocks(page, language="python", pages=PAGES):
    return re.findall(rf"```{language}\n(.*?)```", (pages / page).read_text(), re.DOTALL)


def command_lines(*commands):
    """The words of each line that runs one of `commands`. An sbatch file runs `train`."""
    text = "".join(page.read_text() for page in sorted(PAGES.glob("*.md")))
    lines = [(command or "train", *shlex.split(rest, comments=True)) for command, rest in COMMAND.findall(text)]
    return [words for words in dict.fromkeys(lines) if words[0] in commands]


def as_case(words):
    line = " ".join(words)
    marks = [getattr(pytest.mark, extra) for word, extra in EXTRA_OF_WORD.items() if word in line]
    return pytest.param(words, id=line, marks=marks)


@pytest.fixture(scope="module")
def folder(lockstep, home, tmp_path_factory):
    """Holds the files and the runs that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    (folder / "my_tasks.yaml").write_text(blocks("tasks.md", "yaml")[0])
    (folder / "next.yaml").write_text(blocks("README.md", "yaml")[0])
    (folder / "new_task.yaml").write_text(blocks("search.md", "yaml")[0])
    new = pd.read_csv(Path(package.__file__).parent / "examples/intent/val.csv").head(5)
    new.to_csv(folder / "new.csv", index_label="id")
    small = (f"model.encoder={home / 'bert'}", "trainer.max_steps=3", "trainer.accelerator=cpu")
    lockstep.run("train", "task=mixed", *small, run_dir="outputs/first", cwd=folder)
    for name in ("R", "outputs/large", "outputs/teacher"):
        (folder / name).symlink_to(folder / "outputs/first")
    return folder


@pytest.mark.parametrize("words", [*map(as_case, command_lines("train", "doctor", "compare", "serve"))])
def test_a_long_command_accepts_its_settings(lockstep, folder, words):
    assert "batch_size:" in lockstep.run(*words, "--cfg", "job", cwd=folder).output


def test_settings_that_are_only_printed_are_still_checked(lockstep, folder):
    for sweep in ([], ["-m", "seed=0,1"]):
        assert (
            "data.batch_size is 0"
            in lockstep.run("train", *sweep, "data.batch_size=0", "--cfg", "job", ok=False).output
        )


@pytest.mark.onnx
def test_the_commands_and_programs_for_a_saved_model(lockstep, folder, monkeypatch, capsys):
    for words in command_lines("export") + command_lines("evaluate", "predict"):
        lockstep.run(*words, cwd=folder)
    assert json.loads((folder / "scores.json").read_text())["val"].keys() == {"intent", "ner", "similarity"}
    assert len(pd.read_csv(folder / "labels.csv")) == 5

    monkeypatch.chdir(folder)
    names = {"frame": pd.read_csv("new.csv")}
    exec("\n".join(blocks("predicting.md")), names)
    label, score = capsys.readouterr().out.splitlines()[-1].split()
    (expected,) = names["model"].predict("intent", ["Wake me at six"])
    assert (label, float(score)) == (expected["prediction"], pytest.approx(expected["score"], abs=0.02))  # in int8


def test_the_search_page():
    (code,) = blocks("search.md")
    model = package.load(STORED / "release_2/all_kinds/finished")
    *_, ranking = re.split(r"\n(?=model)", code)
    exec(code, {"model": model, "passages": ["A red boot."]})
    assert eval(ranking, {"model": model})[0].keys() >= {"prediction", "score", "relevance"}


def test_the_kinds_the_policy_the_schedule_and_the_head_of_the_forking_page(lockstep, home, tmp_path):
    for name, code in zip(("median", "pairwise", "policy", "schedule", "head"), blocks("forking.md"), strict=True):
        (tmp_path / f"my_{name}.py").write_text(code)
    options = [lockstep.tasks("amount", "pair"), "tasks.amount.kind=my_median.Median", "mixing=my_policy.warm_start"]
    options += ["tasks.order.kind=my_pairwise.Pairwise", f"tasks.order.train={home / 'amount.train.jsonl'}"]
    options += ["tasks.order.text=[a,b]", "tasks.pair.head._target_=my_head.Mlp", "tasks.pair.head.width=64"]
    options += ["optim.schedule=my_schedule.halving", "optim.warmup=0", "mixing.until=0.3"]
    run = lockstep.train(*options, "trainer.max_steps=16", "trainer.log_every_n_steps=4", cwd=tmp_path)
    assert run.metrics["val"]["amount"]["mae"] == pytest.approx(run.metrics["val"]["amount"]["loss"])
    assert run.weights["heads.for_pair.model.3.weight"].shape == (2, 64) and run.audit["steps"]["order"] > 0
    with (run.dir / "csv" / "metrics.csv").open() as file:
        assert [float(row["lr"]) for row in csv.DictReader(file) if row["lr"]] == [1e-3, 5e-4, 2.5e-4, 1.25e-4]


@pytest.mark.download
@pytest.mark.usefixtures("restored_messages")
def test_the_api_page_and_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    pd.DataFrame(corpus.rows("colour", "val")).to_csv("tickets.csv", index=False)
    names = {}
    exec("\n".join(blocks("api.md")), names)
    for folder in ("out", "own", "full"):
        assert package.load(folder).predict("intent", ["red"])[0]["prediction"] in corpus.COLOURS

    monkeypatch.setattr(package, "train", partial(package.train, model="tiny"))  # the default encoder is a large file
    exec("\n".join(blocks("README.md")), names)
    assert names["run"].metrics["val"].keys() == {"topic"}


def test_release_1s_kind_and_policy_train_after_the_one_upgrade_step(lockstep, tmp_path):
    kind, policy = blocks("forking.md", pages=STORED / "release_1" / "examples")
    (tmp_path / "my_kinds.py").write_text(kind.replace("lockstep.data.rows", "lockstep.readers.rows"))
    (tmp_path / "my_policies.py").write_text(policy)
    options = (lockstep.tasks("amount", "pair"), "tasks.amount.kind=my_kinds.Median", "mixing=my_policies.warm_start")
    scores = lockstep.train(*options, cwd=tmp_path).metrics["val"]["amount"]
    assert scores["mae"] == pytest.approx(scores["loss"])


def changed_notebooks():
    """The stored notebooks whose code is not today's, which `test_notebooks.py` runs."""
    today = [code_of(path) for path in ROOT.glob("notebooks/*.ipynb")]
    return [file for file in sorted(STORED.glob("*/examples/*.json")) if json.loads(file.read_text()) not in today]


@pytest.mark.download
@pytest.mark.parametrize("file", changed_notebooks(), ids=lambda file: f"{file.parts[-3]}-{file.stem}")
def test_a_notebooks_code_runs_unchanged(lockstep, tmp_path, file):
    run = lockstep.call(exec, "\n".join(json.loads(file.read_text())), {}, cwd=tmp_path).finish()
    assert "Traceback" not in run.output
