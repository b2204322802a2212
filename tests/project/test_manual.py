"""The manual's code runs as it is printed."""

import csv
import json
import re
import shlex

import pandas as pd
import pytest

import lockstep as package
from tests.addons.serve.test_server import ask, serving
from tests.support import corpus
from tests.support.commands import ROOT, gap


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def write_examples_of_extending(folder):
    for name, code in zip(
        ("kinds", "kinds", "policies", "schedules", "heads"), code_in("how-to/extend.md"), strict=True
    ):
        with (folder / f"my_{name}.py").open("a") as file:
            file.write(code)


def test_a_users_loss_over_the_whole_batch_is_the_same_on_any_layout(lockstep, tmp_path):
    write_examples_of_extending(tmp_path)
    options = (lockstep.tasks("amount"), "tasks.amount.kind=my_kinds.Pairwise", "trainer.precision=64-true")
    alone = lockstep.train(*options, cwd=tmp_path)
    split = lockstep.train(*options, "trainer.devices=2", "data.micro_batch_size=2", cwd=tmp_path)
    assert gap(alone.weights, split.weights) < 1e-9
    assert split.metrics["val"]["amount"] == pytest.approx(alone.metrics["val"]["amount"], abs=1e-9)


def test_the_kind_the_policy_the_schedule_and_the_head_of_the_page_on_extending(lockstep, tmp_path):
    write_examples_of_extending(tmp_path)
    options = [lockstep.tasks("amount", "pair"), "tasks.amount.kind=my_kinds.Median", "mixing=my_policies.warm_start"]
    options += ["tasks.pair.head._target_=my_heads.Mlp", "tasks.pair.head.width=64", "optim.warmup=0"]
    options += ["optim.schedule=my_schedules.halving", "trainer.max_steps=8", "trainer.log_every_n_steps=2"]
    run = lockstep.train(*options, "mixing.until=0.3", "trainer.devices=2", cwd=tmp_path)
    assert run.metrics["val"]["amount"]["mae"] == pytest.approx(run.metrics["val"]["amount"]["loss"])
    assert run.weights["heads.for_pair.model.3.weight"].shape == (2, 64)
    with (run.dir / "csv" / "metrics.csv").open() as file:
        assert [float(row["lr"]) for row in csv.DictReader(file) if row["lr"]] == [1e-3, 5e-4, 2.5e-4, 1.25e-4]
    assert (
        "prediction" in lockstep.run("predict", "name=pair", "text=a", "pair=b", run_dir=run.dir, cwd=tmp_path).output
    )


def test_the_features_change_the_weights_in_the_same_way_on_any_layout(lockstep, tmp_path):
    (tmp_path / "my_features.py").write_text("\n".join(code_in("how-to/feature.md")))
    options = (lockstep.tasks("colour"), "trainer.precision=64-true", "trainer.max_steps=4")
    logits, weights = "features.a._target_=my_features.SmallLogits", "features.b._target_=my_features.SmallWeights"
    plain = lockstep.train(*options, cwd=tmp_path)
    one = lockstep.train(*options, logits, cwd=tmp_path)
    both = lockstep.train(*options, logits, weights, cwd=tmp_path)
    split = lockstep.train(*options, logits, weights, "trainer.devices=2", "data.micro_batch_size=2", cwd=tmp_path)
    assert gap(plain.weights, one.weights) > 1e-6 and gap(one.weights, both.weights) > 1e-6
    assert gap(both.weights, split.weights) < 1e-9


def test_the_reference_of_task_reads_cells_of_its_own(lockstep, tmp_path):
    (tmp_path / "my_kinds.py").write_text(code_in("reference/task.md")[0])
    (tmp_path / "times.yaml").write_text("tasks: {time: {kind: my_kinds.Duration, train: t.csv, val: t.csv}}")
    table = "text;Duration\nred cat;1:30\nold dog;\nnew cat;0:10\nblue dog;2:20\n"
    (tmp_path / "t.csv").write_text(table)
    run = lockstep.train(f"task={tmp_path / 'times.yaml'}", "trainer.max_steps=1", cwd=tmp_path)
    assert list(pd.read_parquet(run.dir / "predictions/val/time.parquet").truth) == pytest.approx([90, 10, 140])
    (tmp_path / "t.csv").write_text(table + "red dog;soon\n")
    refused = lockstep.train(f"task={tmp_path / 'times.yaml'}", cwd=tmp_path, ok=False)
    assert "t.csv, line 6: in `label`, expected a time such as 1:30, but found 'soon'." in refused.output


def test_the_reference_of_task_adds_an_option_to_a_parents():
    names = {}
    exec(code_in("reference/task.md")[1], names)
    assert names["Focal"].Options.model_fields.keys() == {"gamma", *names["Focal"].__base__.Options.model_fields}


@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("restored_messages")
def test_the_python_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    pd.DataFrame(corpus.rows("colour", "val")).to_csv("tickets.csv", index=False)
    exec("\n".join(code_in("how-to/python.md")), {})
    for folder in ("out", "own", "full"):
        assert package.load(folder).predict("intent", ["red"])[0]["prediction"] in corpus.COLOURS
    assert (tmp_path / "full" / "report.html").exists()


@pytest.mark.download
@pytest.mark.serve
def test_the_page_on_relations(lockstep, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/how-to/relations.md").read_text()
    assert re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1] in (ROOT / "conf/task/repairs.yaml").read_text()
    run = lockstep.run(*shlex.split(re.search(r"\$ lockstep (train .*)", page)[1]), cwd=tmp_path)
    run.dir = tmp_path / "outputs/repairs"
    assert run.metrics["val"]["links"]["f1"] > 0.75

    with serving(lockstep, run) as port:
        _, (served,) = ask(port, json.loads(re.search(r"\$ curl .* -d '(.*)'", page)[1]))
    assert served["status"]["prediction"] == "fixed" and len(served["entities"]["entities"]) == 3
    monkeypatch.chdir(tmp_path)
    exec(*code_in("how-to/relations.md"), {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
