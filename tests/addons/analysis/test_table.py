"""The table of scored rows, its slices, and the comparison of two models, against pandas and scikit-learn."""

import json
import random
import resource

import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score

import lockstep as package
from lockstep.addons.analysis.table import Table
from lockstep.commands.cli import main
from lockstep.errors import InputError
from tests.support import corpus


def tickets(count, seed):
    rng = random.Random(seed)
    rows = [corpus.classification(rng, i) | {"channel": ["email", "chat", ""][i // 3 % 3]} for i in range(count)]
    return [row | {"text": f"{row['text']} {seed}x{i}", "line": i % 2} for i, row in enumerate(rows)]


@pytest.fixture(scope="module")
def pair_of_runs(lockstep, tmp_path_factory):
    """An early and a later model of one task, which has only a test set."""
    folder = tmp_path_factory.mktemp("tickets")
    test = tickets(150, 1)
    test[4]["label"] = None
    files = {"train": tickets(60, 0), "test": test}
    files = {split: str(corpus.write_rows(folder / f"{split}.jsonl", rows)) for split, rows in files.items()}
    task = {"kind": "classification", "slices": ["channel", "line"], **files}
    options = f"task={corpus.write_tasks(folder / 'task.yaml', {'t': task})}", "model.dropout=0", "data.batch_size=2"
    lengths = [("trainer.max_steps=1", "optim.lr=0"), ("trainer.max_steps=120", "optim.lr=5e-3")]
    return *(lockstep.train(*options, *length, "optim.head_lr_factor=3") for length in lengths), test


def table_of(run):
    return pd.read_parquet(run.dir / "predictions" / "test" / "t.parquet")


def test_every_kind_has_a_row_per_example_and_an_interval(trained):
    for name, scores in trained.metrics["val"].items():
        table = pd.read_parquet(trained.dir / "predictions" / "val" / f"{name}.parquet")
        assert table["line"].tolist() == list(range(1, corpus.VAL_ROWS + 1))
        assert trained.metrics["intervals"]["val"][name].keys() == scores.keys() - {"examples"}
        for key, (low, high) in trained.metrics["intervals"]["val"][name].items():
            assert low <= scores[key] <= high and low < high
    amounts = pd.read_parquet(trained.dir / "predictions" / "val" / "amount.parquet")
    assert amounts["truth"].corr(amounts["prediction"]) == pytest.approx(trained.metrics["val"]["amount"]["pearson"])


@pytest.mark.addon("predict")
def test_the_table_holds_what_predict_gives(pair_of_runs):
    _, run, rows = pair_of_runs
    table, labelled = table_of(run), [row for row in rows if row["label"]]
    answers = package.load(run.dir).predict("t", [row["text"] for row in labelled])
    assert table["line"].tolist() == [line for line in range(1, 151) if line != 5]
    assert table["truth"].tolist() == [row["label"] for row in labelled]
    assert table["prediction"].tolist() == [answer["prediction"] for answer in answers]
    assert table["score"].tolist() == pytest.approx([answer["score"] for answer in answers], abs=1e-5)
    assert table["channel"].tolist() == [row["channel"] or "(empty)" for row in labelled]
    assert table["slices.line"].tolist() == [str(row["line"]) for row in labelled]
    assert table["loss"].mean() == pytest.approx(run.metrics["test"]["t"]["loss"])


@pytest.mark.addon("report")
def test_slices_and_the_interval_of_accuracy_are_those_of_the_references(pair_of_runs):
    run = pair_of_runs[0]
    table, slices = table_of(run), run.metrics["slices"]["test"]["t"]["channel"]
    assert list(slices) == ["(empty)", "chat", "email"]
    for value, rows in table.groupby("channel"):
        sides = rows["truth"], rows["prediction"]
        expected = [len(rows), accuracy_score(*sides), f1_score(*sides, average="macro")]
        assert [slices[value][key] for key in ("examples", "accuracy", "f1")] == pytest.approx(expected)
    wilson = stats.binomtest(int((~table["wrong"]).sum()), len(table)).proportion_ci(method="wilson")
    assert run.metrics["intervals"]["test"]["t"]["accuracy"] == pytest.approx(list(wilson))
    assert "The weakest slices" in run.output and f"accuracy {wilson.low:.3f} to {wilson.high:.3f}" in run.output
    page = (run.dir / "report.html").read_text()
    assert "By channel" in page and page.count("test.jsonl:") == 10


@pytest.mark.addon("confidence", "evaluate")
def test_against_gives_the_paired_difference_and_the_changed_rows(lockstep, pair_of_runs, tmp_path):
    old, new, rows = pair_of_runs
    options = "split=test", f"against={old.dir}", f"output={tmp_path / 'out.json'}", f"predictions={tmp_path}"
    output = lockstep.run("evaluate", *options, "trainer.devices=2", run_dir=new.dir).output
    found, gains = json.loads((tmp_path / "out.json").read_text()), table_of(old)["wrong"] * 1 - table_of(new)["wrong"]
    change = found["differences"]["test"]["t"]["accuracy"]
    assert change["value"] == pytest.approx(gains.mean())
    # Student's interval, which is symmetric, comes near one that leans away from the bounds.
    assert change["interval"] == pytest.approx(list(stats.ttest_1samp(gains, 0).confidence_interval()), abs=0.015)
    for name, gain in (("fixed", 1), ("broken", -1)):
        listed = found["changed_rows"]["test"]["t"][name]
        assert [row["line"] for row in listed] == table_of(new)["line"][gains == gain].tolist()
        assert all(row["text"] == rows[row["line"] - 1]["text"] for row in listed)
    assert " better\n" in output and f"{(gains == 1).sum()} rows were fixed" in output
    assert pd.read_parquet(tmp_path / "test" / "t.parquet")["prediction"].equals(table_of(new)["prediction"])


@pytest.mark.addon("evaluate")
def test_against_compares_every_kind(lockstep, trained, tmp_path):
    run = lockstep.run("evaluate", f"against={trained.dir}", f"output={tmp_path / 'out.json'}", run_dir=trained.dir)
    differences = json.loads((tmp_path / "out.json").read_text())["differences"]["val"]
    assert differences.keys() == corpus.TASKS.keys() and run.output.count("the same\n") == len(corpus.TASKS)
    assert all(each == {"value": 0, "interval": [0, 0]} for own in differences.values() for each in own.values())


@pytest.mark.addon("evaluate", "multilabel")
def test_against_says_which_entities_changed(lockstep, trained, tmp_path):
    untrained = lockstep.train(lockstep.tasks("places"), "trainer.max_steps=1", "optim.lr=0")
    lockstep.run("evaluate", f"against={untrained.dir}", f"output={tmp_path / 'out.json'}", run_dir=trained.dir)
    fixed = json.loads((tmp_path / "out.json").read_text())["changed_rows"]["val"]["places"]["fixed"]
    colours = [row["in_words"] for row in fixed if "B-COL" in row["truth"] and row["in_words"]["truth"]]
    assert colours and all(each["after"] == each["truth"] != each["before"] for each in colours)
    assert {each["truth"] for each in colours} <= {f"{colour} [COL]" for colour in corpus.COLOURS}


@pytest.mark.addon("evaluate")
def test_against_leaves_out_the_rows_that_only_the_other_model_trained_on(lockstep, pair_of_runs, tmp_path):
    old, _, rows = pair_of_runs
    file = corpus.write_rows(tmp_path / "leaky.jsonl", rows[:100])
    task = corpus.write_tasks(tmp_path / "task.yaml", {"t": {"kind": "classification", "train": str(file)}})
    leaky = lockstep.train(f"task={task}", "trainer.max_steps=1")
    output = lockstep.run("evaluate", "split=test", f"against={leaky.dir}", run_dir=old.dir).output
    assert "a model has trained on 99 of the 149 rows" in output
    assert output.split("Change from")[1].splitlines()[3].split()[:4] == ["t", "test", "accuracy", "50"]


@pytest.mark.parametrize(("column", "message"), [("chanel", "channel"), ("text", "more than 1,000 different values")])
def test_a_column_that_cannot_be_sliced_by_is_refused_before_training(lockstep, tmp_path, column, message):
    file = corpus.write_rows(tmp_path / "val.jsonl", tickets(1001, 2))
    with pytest.raises(InputError, match=f"tasks.colour.val: .*{message}"):
        lockstep.job(lockstep.tasks("colour"), f"tasks.colour.val={file}", f"tasks.colour.slices={column}")


def evaluate_with_little_space(*words):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    main(["evaluate", *words])


@pytest.mark.addon("evaluate")
def test_a_temporary_file_that_cannot_be_written_ends_all_ranks_with_one_message(lockstep, pair_of_runs):
    words = f"run_dir={pair_of_runs[1].dir}", "split=test", "trainer.devices=2"
    run = lockstep.call(evaluate_with_little_space, *words).finish(ok=False)
    assert run.output.count("Cannot write a temporary file") == 1 and "TMPDIR" in run.output
    assert "Traceback" not in run.output
    run.assert_nothing_is_left()


def test_a_sets_name_cannot_leave_the_folder(tmp_path):
    assert Table(tmp_path, "val", "t/../../../x").path.parent == tmp_path / "val" / "t"
