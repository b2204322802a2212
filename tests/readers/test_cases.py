"""Layouts that people really use, from the task file to the rows, labels, scores and warnings.

The files in tests/cases have model-written rows.
"""

import csv
import re

import pytest
from sklearn.metrics import f1_score

from lockstep.data.checks import inspect_data
from lockstep.data.overview import show_overview
from lockstep.errors import InputError
from tests.support import corpus
from tests.support.feeds import (
    CASES,
    findings,
    guess,
    truths,
    values,
)

TOPICS = ["billing", "delivery", "quality"]


def table(name, file):
    with (CASES / name / file).open() as lines:
        return list(csv.DictReader(lines))


@pytest.mark.parametrize(
    "name", ["multi_hot", "multi_hot_named", "label_columns", "spacy_cats", "spacy_cats csv.yaml", "doccano_hash"]
)
def test_three_labels_however_they_are_written(case, name):
    names = ["0", "1", "2"] if name == "multi_hot" else TOPICS
    for feed, file in zip(case(*name.split()), ("train.csv", "val.csv"), strict=True):
        marks = [[int(row[topic]) for topic in TOPICS] for row in table("label_columns", file)]
        assert feed.task.labels == names and not findings(feed)
        assert truths(feed) == [[label for label, mark in zip(names, row, strict=True) if mark] for row in marks]
    decoded, f1 = guess(feed)
    predicted = [[int(label in each["prediction"]) for label in names] for each in decoded]
    assert f1 == pytest.approx(f1_score(marks, predicted, average="macro"))


def test_labels_are_split_only_where_their_parts_are_labels(feed_of):
    def feed(*cells, **keys):
        return feed_of("multilabel", [{"text": "a", "label": cell} for cell in cells], **keys)

    assert feed("C#", "F#", "C", "FOOD#PRICE").task.labels == ["C", "C#", "F#", "FOOD#PRICE"]
    assert truths(feed("a#b", labels=["a", "b"])) == [["a", "b"]]
    assert "'a b' looks like several labels joined. To split it, set tasks.t.separator: ' '" in findings(
        feed("a", "b", "a b")
    )
    assert truths(feed("a,x b", "b", separator=" ")) == [["a,x", "b"], ["b"]]


def test_a_column_per_class_keeps_its_order_and_a_label_that_no_row_has(feed_of):
    records = [{"text": "a", "z": 1, "y": 0, "x": 0}, {"text": "a", "z": 0, "y": True, "x": 0}]
    for kind, expected in (("classification", ["z", "y"]), ("multilabel", [["z"], ["y"]])):
        feed = feed_of(kind, records, label=["z", "y", "x"])
        assert (feed.task.labels, truths(feed)) == (["z", "y", "x"], expected)


def test_minus_one_is_a_class_with_a_warning_until_it_is_skipped(case):
    train, _ = case("minus_one")
    assert train.task.labels == ["-1", "0", "1", "2"] and "set tasks.t.skip_labels: ['-1']" in findings(train)
    train, _ = case("minus_one", skip_labels=[-1])
    assert truths(train) == [row["label"] for row in table("minus_one", "train.csv") if row["label"] != "-1"]
    assert not findings(train) and not findings(case("minus_one", labels=[-1, 0, 1, 2])[0])


@pytest.mark.parametrize("marker", ["#N/A", "nan", "NULL", "-100"])
def test_other_marks_of_a_missing_label(feed_of, marker):
    records = [{"text": "a", "label": label} for label in ("1", "2", marker)]
    assert f"1 rows have the label {marker!r}" in findings(feed_of("classification", records))
    assert truths(feed_of("regression", records, skip_labels=[marker])) == [1, 2]


def test_fasttext_and_zipped(case):
    lines = (CASES / "fasttext" / "train.txt").read_text().splitlines()
    expected = [tuple(line.removeprefix("__label__").split(" ", 1))[::-1] for line in lines]
    assert values(case("fasttext")[0]) == expected
    train, val = case("zipped")
    assert (len(train), len(val), train.task.labels) == (48, 12, TOPICS)


@pytest.mark.parametrize(
    ("kind", "record", "cause"),
    [
        ("tagging", lambda i: {"tokens": "a", "tags": ["O", "B-x"][i % 2]}, r"one word.*tasks\.t\.group"),
        ("tagging", lambda i: {"tokens": "a b", "tags": "O O"}, "every word has the tag 'O'"),
        ("multilabel", lambda i: {"text": "a", "label": ["all", "ab"[i % 2]]}, "every row has the label 'all'"),
        ("classification", lambda i: {"text": "a", "label": i}, "30 labels in 30 rows"),
    ],
)
def test_doctor_names_the_cause_and_not_the_overlap(prepare, tmp_path, kind, record, cause):
    corpus.write_rows(tmp_path / "a.jsonl", map(record, range(30)))
    (verdict,) = inspect_data(prepare(kind=kind, train="a.jsonl", val="a.jsonl"))
    assert verdict.level == "FAULT" and re.search(cause, verdict.finding)


def test_the_overview_shows_an_example_of_each_task_and_its_doubts(lockstep, tmp_path, caplog):
    rows = [{"text": "Red cats", "label": "x"}, {"text": "a", "label": -1}]
    file = corpus.write_rows(tmp_path / "a.jsonl", rows)
    job = lockstep.job(f"tasks.flow.train={file}", "tasks.flow.val=null")
    with caplog.at_level("INFO"):
        show_overview(job.splits, job.plan, job.data.training_feeds)
    assert "Example of flow (a.jsonl, line 1):\n  tokens: [CLS] red cat ##s [SEP]\n  label: 'x'" in caplog.text
    assert caplog.text.count("Example of") == len(corpus.TASKS) and "red/B-COL" in caplog.text
    assert "tasks.flow.skip_labels" in caplog.text


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("classification", {"group": "id"}),
        ("tagging", {"label": ["a", "b"]}),
        ("tagging", {"separator": "#"}),
        ("mlm", {"skip_labels": [-1]}),
    ],
)
def test_a_key_that_cannot_apply_is_refused(feed_of, kind, keys):
    with pytest.raises(InputError, match=rf"tasks\.t\.{next(iter(keys))}: the kind {kind}"):
        feed_of(kind, [{"text": "a"}], **keys)


@pytest.mark.parametrize("suffix", ["arrow", "docs", "npz", "json", "crc"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "deleted"])
def test_a_damaged_cache_entry_is_built_again(case, tmp_path, suffix, damage):
    def content():
        train, _ = case("multi_hot")
        return train.survey, train.file.tokens.tolist(), [train.file[row] for row in range(len(train))]

    before = content()
    files = {file: file.read_bytes() for file in (tmp_path / "cache").glob(f"*.{suffix}")}
    for file, whole in files.items():
        half = len(whole) // 2
        file.unlink()
        if damage != "deleted":
            file.write_bytes(whole[:half] + (bytes([whole[half] ^ 1]) + whole[half + 1 :]) * (damage == "flipped"))
    assert content() == before and files == {file: file.read_bytes() for file in files} != {}
