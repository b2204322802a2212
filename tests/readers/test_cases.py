"""Layouts that people really use, from the task file to the rows, labels, scores and warnings.

The files in tests/cases have model-written rows.
"""

import re

import pytest

from lockstep.data.checks import inspect_data
from lockstep.data.overview import show_overview
from lockstep.errors import InputError
from tests.support import corpus
from tests.support.feeds import (
    findings,
    table,
    truths,
)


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


@pytest.mark.parametrize(
    ("kind", "record", "cause"),
    [
        ("tagging", lambda i: {"tokens": "a", "tags": ["O", "B-x"][i % 2]}, r"one word.*tasks\.t\.group"),
        ("tagging", lambda i: {"tokens": "a b", "tags": "O O"}, "every word has the tag 'O'"),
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
        train, _ = case("minus_one")
        return train.survey, train.file.tokens.tolist(), [train.file[row] for row in range(len(train))]

    before = content()
    files = {file: file.read_bytes() for file in (tmp_path / "cache").glob(f"*.{suffix}")}
    for file, whole in files.items():
        half = len(whole) // 2
        file.unlink()
        if damage != "deleted":
            file.write_bytes(whole[:half] + (bytes([whole[half] ^ 1]) + whole[half + 1 :]) * (damage == "flipped"))
    assert content() == before and files == {file: file.read_bytes() for file in files} != {}
