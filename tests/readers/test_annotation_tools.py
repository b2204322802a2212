"""What annotation tools mean by their offsets, their empty labels and their other columns."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from lockstep.errors import InputError
from lockstep.readers import read
from lockstep.readers.rows import Field, Shape
from lockstep.readers.sources import locate
from lockstep.readers.unannotated import EMPTY_STRETCH
from tests.readers.test_formats import CLASSES, MULTI, QA, TAGGING, jsonl
from tests.readers.test_layouts import MARKED, TEXT, studio

CASES = Path(__file__).parents[1] / "cases"


def rows_of(path, fields, **label_keys):
    return list(read(locate(path.name, path.parent), [*fields[:-1], replace(fields[-1], **label_keys)]))


@pytest.fixture
def rows(tmp_path):
    def write_and_read(records, fields, form="jsonl", **label_keys):
        path = tmp_path / f"a.{form}"
        if form == "csv":
            cells = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in records]
            pd.DataFrame(cells).to_csv(path, index=False)
        else:
            path.write_text(jsonl(*records) if form == "jsonl" else json.dumps(records))
        return rows_of(path, fields, **label_keys)

    return write_and_read


def labels(rows):
    return [row.values[-1] for row in rows]


def marked(rows):
    return [row.values[0].text[start:end] for row in rows for start, end, _ in row.values[1].spans]


def test_a_files_offsets_are_seen_to_count_utf16_units():
    found = rows_of(CASES / "doccano_utf16" / "train.jsonl", TAGGING)
    assert all(name.istitle() and name.isalpha() for name in marked(found))
    assert sum("UTF-16" in "".join(row.remarks) for row in found) == 36
    assert "and" in marked(rows_of(CASES / "doccano_utf16" / "train.jsonl", TAGGING, release=2))


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("before", "length"), [("😀", 1), ("😀", 2), ("😀😀😀😀 ", 5), ("😀😀😀😀 ", 9), ("a\nb\n", 4), ("a\nb\n", 6)]
)
def test_offsets_that_quote_no_text_in_each_unit(rows, form, before, length):
    texts = [f"{before}Ivo and Una", f"{before}去北京了", f"{before}Oslo"]
    places = [(0, 3), (1, 3), (0, 4)]
    records = [{"text": t, "label": [[length + a, length + b, "X"]]} for t, (a, b) in zip(texts, places, strict=True)]
    assert marked(rows(records, TAGGING, form)) == ["Ivo", "北京", "Oslo"]


def test_the_first_emoji_may_come_late(rows):
    records = [{"text": "Ivo sat", "label": [[0, 3, "X"]]}] * 300 + [{"text": "😀 Una sat", "label": [[3, 6, "X"]]}]
    assert marked(rows(records, TAGGING))[-1] == "Una"


def test_a_stretch_of_empty_rows_is_remarked_on_and_can_be_skipped(rows):
    path = CASES / "unannotated_rows" / "train.jsonl"
    assert [row.line for row in rows_of(path, TAGGING) if EMPTY_STRETCH in row.remarks] == list(range(19, 73))
    assert [row.line for row in rows_of(path, TAGGING, skip=("[]",)) if row.values[1]] == list(range(1, 19))
    records = [{"text": "a", "label": label} for label in [["x"], [], []] * 30 + [[]] * 12 + [["x"]] + [[]] * 60]
    assert [row.line for row in rows(records, MULTI) if row.remarks] == list(range(104, 164))
    records = [{"text": "a", "label": label} for label in ([["x"]] * 50 + [[]] * 12) * 2]
    assert [row.line for row in rows(records, MULTI) if row.remarks] == list(range(113, 125))
    assert labels(rows([{"text": "a", "label": ""}], MULTI, "csv", skip=("[]",))) == [None]


@pytest.mark.parametrize("form", ["json", "csv"])
def test_label_studios_annotator_tells_nothing_from_not_annotated(rows, form):
    def export(label):
        record = {"text": TEXT, "question": "?", "context": TEXT}
        return [record | {"annotator": 1, "label": label}, record | {"annotator": 1}, record]

    assert labels(rows(export([MARKED]), TAGGING, form))[1:] == [["O"] * 4, None]
    assert labels(rows(export({"choices": ["x", "y"]}), MULTI, form)) == [["x", "y"], [], None]
    assert labels(rows(export([MARKED]), QA, form, column="label")) == [[("New York", 4)], [], None]
    assert labels(rows(export([MARKED]), TAGGING, form, release=2))[1:] == [None, None]


def test_each_path_of_a_taxonomy_is_a_label(rows):
    value = {"taxonomy": [["Animal", "Cat"], ["Plant"]]}
    assert labels(rows([studio("a", value)], MULTI, "json")) == [["Animal / Cat", "Plant"]]
    for form in ("json", "csv"):
        assert labels(rows([{"text": "a", "label": [value]}], MULTI, form)) == [["Animal / Cat", "Plant"]]
        assert labels(rows([{"text": "a", "label": [{"taxonomy": [["A", "B"]]}]}], CLASSES, form)) == ["A / B"]
    region = {"start": 4, "end": 12, "taxonomy": [["Place", "City"]]}
    assert labels(rows([studio(TEXT, region)], TAGGING, "json"))[0].spans == [(4, 12, "Place / City")]


def test_label_studios_answers_have_a_start(rows):
    span = {"start": 8, "end": 11, "text": "art", "labels": ["Answer"]}
    data = {"question": "?", "context": "art for art"}
    tasks = [studio("", span) | {"data": data}, studio("") | {"data": data}, {"data": data, "annotations": []}]
    assert labels(rows(tasks, QA, "json", column="answers")) == [[("art", 8)], [], None]
    assert labels(rows([data | {"answers": [span]}], QA, "csv")) == [[("art", 8)]]
    assert labels(rows([data | {"answers": [span]}], QA, release=2)) == [[("art", 0)]]


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_an_answers_offset_may_have_a_column_of_its_own(rows, form):
    def found(*cells, column="answer_start", **keys):
        records = [{"question": "?", "context": "party art, or art", "answers": a, column: s} for a, s in cells]
        return labels(rows(records, QA, form, **keys))

    assert found(("art", 14), ("art", None), ("", -1), ("", None)) == [[("art", 14)], [("art", 6)], [], None]
    assert found((["art", "or"], [14, 11])) == [[("art", 14), ("or", 11)]]
    assert found(("art", 14), column="start") == [[("art", 14)]]
    assert found(("art", 14), column="views") == [[("art", 6)]]
    assert found(("art", 14), release=2) == [[("art", 1)]]
    with pytest.raises(InputError, match="`answer_start` is -7"):
        found(("art", -7))


def test_prodigys_binary_answers_give_the_label(rows):
    def asked(*replies):
        return [{"text": text, "label": label, "answer": answer, "_input_hash": 1} for text, label, answer in replies]

    one = asked(("a", "SPAM", "accept"), ("b", "SPAM", "reject"), ("c", "SPAM", "ignore"))
    assert labels(rows(one, CLASSES)) == ["SPAM", "not SPAM", None]
    assert labels(rows(one, CLASSES, "json", names=("HAM", "SPAM"))) == ["SPAM", "HAM", None]
    assert labels(rows(one, MULTI)) == [["SPAM"], [], None]
    assert labels(rows(one, [CLASSES[0], Field("label", Shape.LABEL, "answer")])) == ["accept", "reject", None]
    assert labels(rows(one, CLASSES, release=2)) == ["SPAM", None, None]
    several = one + asked(("a", "AD", "accept"), ("b", "AD", "reject"))
    assert labels(rows(several, CLASSES)) == ["SPAM", None, None, "AD", None]
    assert labels(rows(several, MULTI)) == [["SPAM", "AD"], [], None, ["SPAM", "AD"], []]
