"""What `train` does about doubtful data: rows that it skips or mends, doubts that stop it, and whose F1 it gives."""

import random
import re

import pytest
import torch
from sklearn.metrics import f1_score

from lockstep import MultiTaskDataModule
from lockstep.data.checks import check_data
from lockstep.errors import InputError
from lockstep.tasks.batch import Batch
from lockstep.tasks.labels import label_counts
from tests.data.test_holdout import case, numbered
from tests.support import corpus
from tests.support.needs import with_addon


@pytest.mark.parametrize("streaming", [False, True])
def test_empty_texts_and_a_totals_row_are_skipped_and_named(prepare, task, caplog, streaming):
    records = [{"text": text, "label": i} for i, text in enumerate(["red", "", "total", " \t", None, "blue", "Total:"])]
    keys = task(records, kind="regression", val=None, streaming=streaming)
    feed = prepare(t=keys)["train"]["t"]
    assert [doc.meta.line for doc in feed.docs] == [1, 3, 6] and (len(feed), feed.survey.skipped) == (3, 4)
    assert re.search(r"skips 3 rows that have an empty text. The first: .*line 2", caplog.text)
    assert re.search(r"skips 1 rows that have a table's totals.*line 7", caplog.text) and "no label" not in caplog.text


@pytest.mark.parametrize(("text", "label", "rows"), [("Grand total", "9", 9), ("9", "TOTAL", 9), ("total", "a", 10)])
def test_totals_are_no_class(prepare, task, text, label, rows):
    feed = prepare(t=task([*numbered(9), {"text": text, "label": label}], val=None))["train"]["t"]
    assert (len(feed), feed.task.labels) == (rows, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("keys", "last", "rows"),
    [
        with_addon("qa", {"kind": "qa", "text": ["a", "b"], "label": "b"}, {"a": "Total", "b": "9"}, 1),
        with_addon("search", {"kind": "embedding", "text": ["a", "b"]}, {"a": "Total", "b": ""}, 1),
        with_addon("spans", {"kind": "spans", "text": "a"}, {"a": "Total", "label": []}, 2),
    ],
)
def test_totals_below_other_annotations(prepare, task, keys, last, rows):
    feed = prepare(t=task([{"a": "red cat", "b": "blue dog", "label": [[0, 3, "X"]]}, last], val=None, **keys))[
        "train"
    ]["t"]
    assert (len(feed), sum(feed.survey.skipped_for.values())) == (rows, 2 - rows)


@pytest.mark.parametrize("kind", ["classification", with_addon("multilabel", "multilabel")])
def test_labels_that_differ_in_case_or_spacing_are_one_unless_both_are_listed(prepare, task, tmp_path, caplog, kind):
    records = [{"text": "a", "label": label} for label in ("late fee", "Late  Fee", "late fee", "other")]
    val = str(corpus.write_rows(tmp_path / "val.jsonl", [{"text": "b", "label": "OTHER"}]))
    splits = prepare(t=task(records, kind=kind, val=val))
    assert splits["train"]["t"].task.survey.counts == {"late fee": 3, "other": 1}
    assert [splits["train"]["t"].file[1].target, splits["val"]["t"].file[0].target] == [[0], [1]]
    assert re.search(r"1 of 4 rows have the label 'Late  Fee', which is read as 'late fee'.*line 2", caplog.text)
    splits = prepare(t=task(records, val=None, labels=["late fee", "Late  Fee", "other"]))
    check_data(splits)
    assert label_counts(splits["train"]["t"].task).tolist() == [2, 1, 1]
    tagged = task([{"text": "a b c", "label": "B-LOC B-loc O"}], kind="tagging", val=None)
    with pytest.raises(InputError, match="'B-LOC' and 'B-loc' differ only in case"):
        check_data(prepare(t=tagged))


@pytest.mark.parametrize(
    ("kind", "label"),
    [("classification", lambda i: i // 300), ("classification", lambda i: i // 10), ("regression", lambda i: i)],
)
def test_a_stream_that_is_sorted_by_label_is_refused(prepare, task, kind, label):
    records = [{"text": f"red {i}", "label": label(i)} for i in range(600)]
    keys = {"kind": kind, "streaming": True, "shuffle_buffer": 100, "val": None}
    with pytest.raises(InputError, match=r"sorted by label.*tasks.t.streaming: false or `shuffle_buffer: 600`"):
        check_data(prepare(t=task(records, **keys)))
    check_data(prepare(t=task(records, **keys | {"shuffle_buffer": 600})))
    random.Random(0).shuffle(records)
    check_data(prepare(t=task(records, **keys)))


def test_a_grave_doubt_stops_training_until_it_is_accepted(lockstep, home, task, tmp_path):
    keys = task([{"text": f"red {i}", "label": i} for i in range(30)])
    options = (f"task={corpus.write_tasks(tmp_path / 'tasks.yaml', {'t': keys})}", "trainer.max_steps=1")
    stopped = lockstep.train(*options, ok=False)
    assert re.search(r"30 labels in 30 rows.*tasks.t.accept_doubts: true", stopped.output)
    assert "Traceback" not in stopped.output and not stopped.dir.exists()
    assert "Warning: t: labels: 30 labels in 30 rows" in lockstep.train(*options, "tasks.t.accept_doubts=true").output
    with pytest.raises(InputError, match="30 labels in 30 rows"):  # under a Trainer of the user's own
        MultiTaskDataModule({"t": keys}, home / "bert", cache_dir=tmp_path).setup("fit")


def f1_of_always(label, feed):
    task, batch = feed.task, Batch([feed.file[row] for row in range(len(feed))])
    logits = torch.zeros(sum(batch.rows_per_example(task.head)), 2, dtype=torch.float64)
    logits[:, task.labels.index(label)] = 1
    return float(task.metrics()["f1"](*task.metric_inputs(logits, batch)))


@pytest.mark.parametrize(
    ("keys", "positive"),
    [
        ({}, "fraud"),
        ({"labels": ["normal", "fraud"]}, "fraud"),
        ({"options": {"positive": "normal"}}, "normal"),
    ],
)
def test_binary_f1_is_the_rarer_classs_unless_a_key_chooses(prepare, keys, positive):
    given = case("binary_majority_f1")
    feed = prepare(given["root"], t=given["t"] | keys)["val"]["t"]
    true = [doc.labels[0] for doc in feed.docs]
    assert f1_of_always("normal", feed) == pytest.approx(f1_score(true, ["normal"] * len(true), pos_label=positive))
    assert f"is that of the label {positive!r}" in feed.task.note_on_scores()


def test_so_is_that_of_two_tags_and_a_wrong_choice_is_refused(prepare, task):
    keys = task([{"text": "a b c d", "label": "keep keep drop keep"}], kind="tagging", val=None)
    feed = prepare(t=keys)["train"]["t"]
    assert (f1_of_always("keep", feed), f1_of_always("drop", feed)) == (0, 0.4)
    with pytest.raises(InputError, match=r"options.positive: 'kep' is no label"):
        prepare(t=keys | {"options": {"positive": "kep"}})
    with pytest.raises(InputError, match=r"options.positive: it chooses between two classes"):
        prepare(t=task(numbered(9), options={"positive": "a"}))
