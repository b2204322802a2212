"""The ways to write a row's labels."""

import pytest
from sklearn.metrics import f1_score

from lockstep.data.checks import inspect_data
from lockstep.errors import InputError
from tests.readers.reading import CLASSES, jsonl, reader_of, values_in
from tests.support import corpus
from tests.support.feeds import findings, guess, table, truths

MULTI = reader_of("multilabel")
TOPICS = ["billing", "delivery", "quality"]


@pytest.fixture
def values(tmp_path):
    return lambda name, content, reader=CLASSES, **options: values_in(tmp_path / name, content, reader, **options)


@pytest.mark.parametrize(
    "cell", [["a", 1], [" a", 1.0, "a"], "a,1", "a; 1", "a|1|", '["a", 1]', "['a', '1']", "['a' '1']", "[a, 1]"]
)
def test_ways_to_list_labels(values, cell):
    content = jsonl({"text": "t", "labels": cell}, {"text": "u", "labels": "[]"}, {"text": "v"})
    assert values("a.jsonl", content, MULTI) == [("t", ["a", "1"]), ("u", []), ("v", [])]


@pytest.fixture
def labels(values):
    def of(cells, reader=MULTI):
        return [label for _, label in values("a.jsonl", jsonl(*({"text": "t", "label": c} for c in cells)), reader)]

    return of


@pytest.mark.parametrize(
    "cells",
    [
        ([0, 1, 1], [0, 0, 0]),
        ([0.0, 1.0, 1.0], [False, False, False]),
        ("[0. 1. 1.]", "[0 0 0]"),
        ("[False  True  True]", "(0, 0, 0)"),
        ("tensor([0., 1., 1.])", "array([0, 0, 0], dtype=int8)"),
        ("0 1 1", "0,0,0"),
        ("011", "000"),
        ({"0": 0, "1": 1.0, "2": True}, '{"0": false}'),
        ("{'0': 0, '1': 1, '2': 1}", ""),
        ({"choices": ["1", "2"]}, "{}"),
        ("{1,2}", []),
    ],
)
def test_vectors_and_mappings(labels, cells):
    assert labels(cells) == [["1", "2"], []]


def test_short_lists_of_numbers_are_vectors_only_if_the_whole_column_says_so(labels):
    assert labels([[0, 1], [1, 0]]) == [["1"], ["0"]]
    assert labels([[0, 1], [2]]) == [["0", "1"], ["2"]]
    assert labels([[0, 1]], reader_of("multilabel", labels=["a", "b", "c"])) == [["0", "1"]]
    assert labels(["100", "101"]) == [["100"], ["101"]]


def test_one_label_out_of_a_structure(labels):
    assert labels([["a"], "['b']", {"a": 0, "b": 1.0}, "{'a': 1, 'b': 0}", []], CLASSES) == ["a", "b", "b", "a", None]
    assert labels(["[0, 1, 0]", [1, 0, 0]], CLASSES) == ["1", "0"]
    assert labels(["(0, 1]", "(1, 5]", "010", "[red]"], CLASSES) == ["(0, 1]", "(1, 5]", "010", "[red]"]


@pytest.mark.parametrize(
    ("cells", "reader", "message"),
    [
        ([[0, 1, 1], [1, 0]], MULTI, "line 1: .*looks like a vector"),
        ([[0, 1, 1]] * 200 + [[2]], MULTI, "line 201: .*expected a vector of 3"),
        ([[0.1, 0.9]], MULTI, "looks like a vector"),
        ([[-1, 1, 1]], MULTI, "looks like a vector"),
        ([{"a": 0.7}], MULTI, "'a' is 0.7, and should be 0 or 1"),
        (["{'a': 1, 'b'"], MULTI, "neither JSON nor Python"),
        (["[[0, 4, 'LOC']]"], MULTI, "expected one value"),
        ([[0, 1, 1]], reader_of("multilabel", labels=["a", "b"]), "3 places, and `labels` has 2"),
        (["['a', 'b']"], CLASSES, "kind: multilabel"),
    ],
)
def test_a_structure_that_is_unclear_is_refused(labels, cells, reader, message):
    with pytest.raises(InputError, match=message):
        labels(cells, reader)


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


def test_a_label_that_every_row_has_is_a_fault(prepare, tmp_path):
    corpus.write_rows(tmp_path / "a.jsonl", [{"text": "a", "label": ["all", "ab"[i % 2]]} for i in range(30)])
    (verdict,) = inspect_data(prepare(kind="multilabel", train="a.jsonl", val="a.jsonl"))
    assert verdict.level == "FAULT" and "every row has the label 'all'" in verdict.finding


def test_other_kinds_refuse_a_separator(feed_of):
    with pytest.raises(InputError, match=r"tasks\.t\.separator: the kind tagging has no lists of labels"):
        feed_of("tagging", [{"text": "a"}], separator="#")
