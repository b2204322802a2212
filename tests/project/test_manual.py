"""The manual's code runs as it is printed."""

import csv
import re
import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from lockstep import registry
from tests.support import corpus
from tests.support.commands import ROOT, gap
from tests.support.serving import ask, serving


def blocks_in(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    """It holds the files of the page on extending. Each block starts with a comment that names its file."""
    for code in blocks_in("docs/extending.md"):
        with (tmp_path / re.match(r"# (\w+\.py)\n", code)[1]).open("a") as file:
            file.write(code)
    return tmp_path


@pytest.fixture
def in_this_process(tmp_path, monkeypatch, restored_messages):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))


def test_the_kind_the_policy_the_schedule_and_the_head(lockstep, folder):
    options = [lockstep.tasks("amount", "pair"), "tasks.amount.kind=my_kinds.Median", "mixing=my_policies.warm_start"]
    options += ["tasks.pair.head._target_=my_heads.Mlp", "tasks.pair.head.width=64", "optim.warmup=0"]
    options += ["optim.schedule=my_policies.halving", "trainer.max_steps=8", "trainer.log_every_n_steps=2"]
    run = lockstep.train(*options, "mixing.until=0.3", "trainer.devices=2", cwd=folder)
    assert run.metrics["val"]["amount"]["mae"] == pytest.approx(run.metrics["val"]["amount"]["loss"])
    assert run.weights["heads.for_pair.model.3.weight"].shape == (2, 64)
    with (run.dir / "csv" / "metrics.csv").open() as file:
        assert [float(row["lr"]) for row in csv.DictReader(file) if row["lr"]] == [1e-3, 5e-4, 2.5e-4, 1.25e-4]


@pytest.mark.addon("doctor", "export", "predict")
def test_the_addons_take_the_kind_and_the_head(lockstep, folder):
    options = [lockstep.tasks("amount", "pair"), "tasks.amount.kind=my_kinds.Median"]
    options += ["tasks.pair.head._target_=my_heads.Mlp"]
    run = lockstep.train(*options, cwd=folder)
    assert "prediction" in lockstep.run("predict", "name=pair", "text=a", "pair=b", run_dir=run.dir, cwd=folder).output
    lockstep.run("export", "name=amount", "output=exported", run_dir=run.dir, cwd=folder)
    assert "No faults" in lockstep.run("doctor", *lockstep.defaults, *options, cwd=folder).output


def test_the_whole_batch_loss_and_the_features_change_the_weights_alike_on_any_layout(lockstep, folder):
    options = [lockstep.tasks("amount"), "tasks.amount.kind=my_kinds.Pairwise"]
    options += ["trainer.precision=64-true", "trainer.max_steps=4"]
    alone = lockstep.train(*options, cwd=folder)
    for change in (
        "tasks.amount.options.margin=1",
        "features.a._target_=my_features.SmallLogits",
        "features.b._target_=my_features.SmallWeights",
    ):
        options.append(change)
        before, alone = alone, lockstep.train(*options, cwd=folder)
        assert gap(before.weights, alone.weights) > 1e-6, change
    split = lockstep.train(*options, "trainer.devices=2", "data.micro_batch_size=2", cwd=folder)
    assert gap(alone.weights, split.weights) < 1e-9
    assert split.metrics["val"]["amount"] == pytest.approx(alone.metrics["val"]["amount"], abs=1e-9)


def test_the_reader(lockstep, folder):
    (folder / "times.yaml").write_text("tasks: {time: {kind: my_kinds.Duration, train: t.csv, val: t.csv}}")
    table = "text;Duration\nred cat;1:30\nold dog;\nnew cat;0:10\nblue dog;2:20\n"
    (folder / "t.csv").write_text(table)
    run = lockstep.train(f"task={folder / 'times.yaml'}", "trainer.max_steps=1", cwd=folder)
    assert "label: 90.0" in run.output and run.metrics["val"]["time"]["examples"] == 3
    (folder / "t.csv").write_text(table + "red dog;soon\n")
    refused = lockstep.train(f"task={folder / 'times.yaml'}", cwd=folder, ok=False)
    assert "t.csv, line 6: in `label`, expected a time such as 1:30, but found 'soon'." in refused.output


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("in_this_process")
def test_the_tutorial_predicts_with_its_task_files_model(lockstep, tmp_path, capsys):
    rows = pd.DataFrame(corpus.rows("colour", "val")).rename(columns={"text": "body", "label": "topic"})
    rows.to_csv("tickets.csv", index=False)
    (tmp_path / "my_tasks.yaml").write_text(*blocks_in("docs/tutorial.md", "yaml"))
    lockstep.run("train", *lockstep.defaults, "task=my_tasks.yaml", run_dir=tmp_path / "outputs/tickets", cwd=tmp_path)
    exec(*blocks_in("docs/tutorial.md"), {})
    assert re.search(r"'prediction': '(\w+)'", capsys.readouterr().out)[1] in corpus.COLOURS


@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("in_this_process")
def test_training_from_python(tmp_path):
    pd.DataFrame(corpus.rows("colour", "val")).to_csv("tickets.csv", index=False)
    exec("\n".join(blocks_in("docs/reference/training.md")), {})
    assert all((tmp_path / name / "model/model.safetensors").exists() for name in ("out", "own", "full"))
    assert (tmp_path / "full/metrics.json").exists()


@pytest.mark.download
@pytest.mark.serve
@pytest.mark.addon("relations", "formats", "serve")
@pytest.mark.usefixtures("in_this_process")
def test_the_page_on_relations(lockstep, tmp_path, capsys):
    page = registry.FOLDER / "relations/README.md"
    assert blocks_in(page, "yaml")[0] in next(ROOT.glob("[cs]*/**/task/repairs.yaml")).read_text()
    run = lockstep.run(*shlex.split(blocks_in(page, "bash")[0])[1:], cwd=tmp_path)
    run.dir = tmp_path / "outputs/repairs"
    assert run.metrics["val"]["links"]["f1"] > 0.75

    with serving(lockstep, run) as port:
        _, (served,) = ask(port, {"inputs": ["The plumber replaced the hose of the pump."]})
    assert served["status"]["prediction"] == "fixed" and len(served["entities"]["entities"]) == 3
    exec(*blocks_in(page), {})
    assert [capsys.readouterr().out] == blocks_in(page, "text")


@pytest.mark.download
@pytest.mark.onnx
@pytest.mark.addon("select", "folds", "confidence", "report", "evaluate", "export", "predict")
def test_the_page_on_labelling(lockstep, tmp_path):
    """With the tiny encoder, and two folds for five."""
    page, example = "docs/labelling.md", "src/lockstep/examples/tickets"
    setup, *blocks = blocks_in(page, "bash")
    shutil.copytree(ROOT / example, tmp_path / example)
    here = tmp_path / subprocess.check_output(["sh", "-ec", f"{setup}pwd"], cwd=tmp_path, text=True).strip()
    (here / "label.py").write_text(*blocks_in(page))
    (here / "my_tasks.yaml").write_text(*blocks_in(page, "yaml"))
    commands = "".join(blocks).replace("folds=5", "folds=2 model=tiny").replace("exclude=", "model=tiny exclude=")
    for program, *words in map(shlex.split, commands.replace("random=", "model=tiny random=").splitlines()):
        if program == "python":
            subprocess.run([sys.executable, *words], cwd=here, check=True)
        else:
            lockstep.run(*words, cwd=here)

    labelled = pd.concat(pd.read_csv(here / f"{name}.csv") for name in ("scoring", "round1", "round2"))
    assert len(labelled) == labelled["body"].str.lower().nunique() == 310
    assert "What should be done next?" in (here / "outputs/round1/report.html").read_text()
    results = pd.read_csv(here / "teams.csv").merge(pd.read_csv(here / "answers.csv"))
    assert results["prediction"].isna().equals(results["abstained"])
    answered = results[~results["abstained"] & results["id"].isin(labelled["id"][:100])]
    assert 20 < len(answered) < 100 and (answered["prediction"] == answered["team"]).mean() > 0.8
