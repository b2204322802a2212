"""Regression with several targets: each is standardised by itself, and comes back in its own units everywhere."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from transformers import AutoTokenizer

import lockstep as package
from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.errors import InputError
from lockstep.tasks.batch import Batch
from tests.support import corpus

CASE = Path(__file__).parents[1] / "cases" / "two_targets"
TARGETS = ["size", "price"]
ROWS = [
    {"text": f"{'very ' * (i % 4)}{corpus.COLOURS[i % 3]} cat", "size": i % 4 / 10, "price": 900 + 200 * (i % 3)}
    for i in range(12)
]
TEXTS = [row["text"] for row in ROWS]


def data_for(home, rows=ROWS, settings=None, **keys):
    task = {"kind": "regression", "train": rows, "label": TARGETS} | keys
    return MultiTaskDataModule({"t": task}, home / "bert", cache_dir=home / "cache", **settings or {})


@pytest.fixture(scope="module")
def run(lockstep, home):
    rows = str(corpus.write_rows(home / "targets.jsonl", ROWS))
    task = {"kind": "regression", "train": rows, "val": rows, "label": TARGETS}
    tasks = corpus.write_tasks(home / "targets.yaml", {"t": task})
    return lockstep.train(f"task={tasks}", "trainer.max_steps=40", "optim.lr=3e-3", "model.dropout=0")


def predicted(model):
    return np.array([[result["prediction"][name] for name in TARGETS] for result in model.predict("t", TEXTS)])


@pytest.fixture(scope="module")
def answers(run):
    return predicted(package.load(run.dir))


@pytest.mark.addon("predict", "report")
def test_each_target_is_scored_and_reported_in_its_own_units(run, answers):
    scores = run.metrics["val"]["t"]
    for name, own in zip(TARGETS, answers.T, strict=True):
        true = np.array([row[name] for row in ROWS])
        assert scores[f"pearson_{name}"] == pytest.approx(pearsonr(own, true).statistic, abs=1e-5)
        assert scores[f"mse_{name}"] == pytest.approx(np.mean((own - true) ** 2), rel=1e-3)
        assert scores[f"mse_{name}"] < true.var() / 2
    assert scores["pearson"] == pytest.approx((scores["pearson_size"] + scores["pearson_price"]) / 2)
    assert "label: size 0.0000, price 900.0000" in run.output
    assert "000, price " in (run.dir / "report.html").read_text()


@pytest.mark.addon("predict")
def test_predict_writes_a_column_per_target(lockstep, home, run, answers, tmp_path):
    lockstep.run("predict", f"input={home / 'targets.jsonl'}", f"output={tmp_path / 'out.csv'}", run_dir=run.dir)
    table = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    found = [[float(row[f"prediction.{name}"]) for name in TARGETS] for row in table]
    assert np.allclose(found, answers, atol=1e-3)


@pytest.mark.addon("export", "predict")
def test_the_export_gives_the_users_units_and_can_be_trained_on(home, run, answers, tmp_path):
    from lockstep.addons.export.huggingface import plain_model

    plain, tokenizer = plain_model(package.load(run.dir).network, "t"), AutoTokenizer.from_pretrained(home / "bert")
    assert list(plain.config.id2label.values()) == TARGETS
    assert np.allclose(plain(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach(), answers, atol=1e-3)
    plain.save_pretrained(tmp_path / "plain")
    tokenizer.save_pretrained(tmp_path / "plain")
    task = {"kind": "regression", "train": ROWS[:7], "label": TARGETS[::-1]}
    data = MultiTaskDataModule({"t": task}, tmp_path / "plain", cache_dir=home / "cache")
    MultiTaskModule(data).save(tmp_path / "again")
    assert np.allclose(predicted(package.load(tmp_path / "again")), answers, atol=1e-3)


@pytest.mark.addon("export", "predict")
@pytest.mark.onnx
def test_onnx_gives_the_same_values(lockstep, run, answers, tmp_path):
    lockstep.run("export", "format=onnx", f"output={tmp_path / 'graph'}", run_dir=run.dir)
    assert np.allclose(predicted(package.load(tmp_path / "graph")), answers, rtol=1e-5, atol=1e-4)
    survey = json.loads((tmp_path / "graph" / "tasks.json").read_text())["tasks"]["t"]["survey"]
    assert survey["means"] == pytest.approx([0.15, 1100])


@pytest.mark.addon("distil", "predict")
def test_a_teachers_targets_are_matched_by_name_and_put_in_the_students_units(home, run, answers):
    feed = data_for(home, ROWS[:7], label=TARGETS[::-1], teacher=str(run.dir)).splits["train"]["t"]
    logits = torch.tensor(np.concatenate([feed.file[row].soft_targets for row in range(7)]))
    results = map(feed.task.result, feed.task.decode(logits, None))
    assert np.allclose([[each["prediction"][name] for name in TARGETS] for each in results], answers[:7], atol=1e-3)
    with pytest.raises(InputError, match="has several targets, and this task has one"):
        data_for(home, label="size", teacher=str(run.dir))


def test_a_missing_target_is_left_out_of_the_statistics_the_loss_and_the_scores(home):
    cells = [(1, 10), (3, None), (-1, 30), (None, None)]
    rows = [{"text": text, "size": a, "price": b} for text, (a, b) in zip(TEXTS, cells, strict=False)]
    feed = data_for(home, rows, skip_labels=[-1]).splits["train"]["t"]
    assert (len(feed), feed.survey.skipped, feed.survey.means, feed.survey.stds) == (3, 1, [2, 20], [1, 10])
    batch, logits = Batch([feed.file[row] for row in range(3)]), torch.zeros(3, 2).double().requires_grad_()
    loss = feed.task.loss(logits, batch) / batch.weight
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (1, [[0.5, 0.5], [-0.5, 0], [0, -0.5]])
    assert feed.task.metrics()["mse_price"](*feed.task.metric_inputs(logits.detach(), batch)) == 100


def test_one_column_may_hold_a_list_of_targets(home):
    rows = [{"text": row["text"], "label": str([row["size"], row["price"]])} for row in ROWS]
    listed, apart = data_for(home, rows, label="label", labels=TARGETS).tasks["t"], data_for(home).tasks["t"]
    assert (listed.labels, listed.survey.means) == (apart.labels, apart.survey.means)
    with pytest.raises(InputError, match=r"line 13: 1 number\(s\), where earlier rows have 2"):
        data_for(home, [*rows, {"text": "a", "label": 1}], label="label")


@pytest.mark.download
def test_both_targets_of_the_case_are_learnt(lockstep):
    settings = (f"task={CASE / 'task.yaml'}", "model=tiny", "trainer.max_steps=60", "trainer.accelerator=cpu")
    run = lockstep.run("train", *settings, cwd=CASE, run_dir=lockstep.new_folder())
    scores = run.metrics["val"]["two_targets"]
    assert min(scores["pearson_quality"], scores["pearson_price"]) > 0.95
