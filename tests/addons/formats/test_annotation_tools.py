"""What annotation tools mean by their offsets, their empty labels and their other columns."""

import json
from pathlib import Path

import pandas as pd
import pytest

from lockstep.doc import Span
from lockstep.errors import InputError
from lockstep.readers.sources import locate
from lockstep.readers.unannotated import EMPTY_STRETCH
from tests.readers.reading import CLASSES, TAGGING, jsonl, label_of, reader_of

CASES = Path(__file__).parents[2] / "cases"
TEXT = "See New York."
MARKED = {"start": 4, "end": 12, "text": "New York", "labels": ["LOC"]}


def studio(text, *values, **more):
    results = [{"from_name": f"c{i}", "value": value} for i, value in enumerate(values)]
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": results, **more}]}


def docs_of(path, reader):
    return list(reader.read(locate(path.name, path.parent)))


@pytest.fixture
def docs(tmp_path):
    def write_and_read(records, reader, form="jsonl"):
        path = tmp_path / f"a.{form}"
        if form == "csv":
            cells = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in records]
            pd.DataFrame(cells).to_csv(path, index=False)
        else:
            path.write_text(jsonl(*records) if form == "jsonl" else json.dumps(records))
        return docs_of(path, reader)

    return write_and_read


@pytest.fixture
def labels(docs):
    return lambda records, reader, form="jsonl": [label_of(doc, reader) for doc in docs(records, reader, form)]


def marked(docs):
    return [doc.text[span.start : span.end] for doc in docs for span in doc.spans]


@pytest.mark.addon("raw_text")
def test_a_files_offsets_are_seen_to_count_utf16_units():
    found = docs_of(CASES / "doccano_utf16" / "train.jsonl", TAGGING)
    assert all(name.istitle() and name.isalpha() for name in marked(found))
    assert sum("UTF-16" in "".join(doc.meta.remarks) for doc in found) == 36


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("before", "length"), [("😀", 1), ("😀", 2), ("😀😀😀😀 ", 5), ("😀😀😀😀 ", 9), ("a\nb\n", 4), ("a\nb\n", 6)]
)
@pytest.mark.addon("raw_text")
def test_offsets_that_quote_no_text_in_each_unit(docs, form, before, length):
    texts = [f"{before}Ivo and Una", f"{before}去北京了", f"{before}Oslo"]
    places = [(0, 3), (1, 3), (0, 4)]
    records = [{"text": t, "label": [[length + a, length + b, "X"]]} for t, (a, b) in zip(texts, places, strict=True)]
    assert marked(docs(records, TAGGING, form)) == ["Ivo", "北京", "Oslo"]


@pytest.mark.addon("raw_text")
def test_the_first_emoji_may_come_late(docs):
    records = [{"text": "Ivo sat", "label": [[0, 3, "X"]]}] * 300 + [{"text": "😀 Una sat", "label": [[3, 6, "X"]]}]
    assert marked(docs(records, TAGGING))[-1] == "Una"


@pytest.mark.addon("raw_text", "multilabel")
def test_a_stretch_of_empty_rows_is_remarked_on_and_can_be_skipped(docs, labels):
    path = CASES / "unannotated_rows" / "train.jsonl"
    assert [doc.meta.line for doc in docs_of(path, TAGGING) if EMPTY_STRETCH in doc.meta.remarks] == list(range(19, 73))
    assert [
        doc.meta.line for doc in docs_of(path, reader_of("tagging", skip_labels=["[]"])) if doc.meta.labelled
    ] == list(range(1, 19))
    records = [{"text": "a", "label": label} for label in [["x"], [], []] * 30 + [[]] * 12 + [["x"]] + [[]] * 60]
    assert [doc.meta.line for doc in docs(records, reader_of("multilabel")) if doc.meta.remarks] == list(
        range(104, 164)
    )
    records = [{"text": "a", "label": label} for label in ([["x"]] * 50 + [[]] * 12) * 2]
    assert [doc.meta.line for doc in docs(records, reader_of("multilabel")) if doc.meta.remarks] == list(
        range(113, 125)
    )
    assert labels([{"text": "a", "label": ""}], reader_of("multilabel", skip_labels=["[]"]), "csv") == [None]


@pytest.mark.parametrize("form", ["json", "csv"])
@pytest.mark.addon("qa", "multilabel")
def test_label_studios_annotator_tells_nothing_from_not_annotated(labels, form):
    def export(label):
        record = {"text": TEXT, "question": "?", "context": TEXT}
        return [record | {"annotator": 1, "label": label}, record | {"annotator": 1}, record]

    assert labels(export([MARKED]), TAGGING, form)[1:] == [["O"] * 4, None]
    assert labels(export({"choices": ["x", "y"]}), reader_of("multilabel"), form) == [["x", "y"], [], None]
    assert labels(export([MARKED]), reader_of("qa", label="label"), form) == [[("New York", 4)], [], None]


@pytest.mark.addon("raw_text", "multilabel")
def test_each_path_of_a_taxonomy_is_a_label(docs, labels):
    value = {"taxonomy": [["Animal", "Cat"], ["Plant"]]}
    assert labels([studio("a", value)], reader_of("multilabel"), "json") == [["Animal / Cat", "Plant"]]
    for form in ("json", "csv"):
        assert labels([{"text": "a", "label": [value]}], reader_of("multilabel"), form) == [["Animal / Cat", "Plant"]]
        assert labels([{"text": "a", "label": [{"taxonomy": [["A", "B"]]}]}], CLASSES, form) == ["A / B"]
    region = {"start": 4, "end": 12, "taxonomy": [["Place", "City"]]}
    assert docs([studio(TEXT, region)], TAGGING, "json")[0].spans == [Span(4, 12, "Place / City")]


@pytest.mark.addon("qa")
def test_label_studios_answers_have_a_start(labels):
    span = {"start": 8, "end": 11, "text": "art", "labels": ["Answer"]}
    data = {"question": "?", "context": "art for art"}
    tasks = [studio("", span) | {"data": data}, studio("") | {"data": data}, {"data": data, "annotations": []}]
    assert labels(tasks, reader_of("qa"), "json") == [[("art", 8)], [], None]
    assert labels([data | {"answers": [span]}], reader_of("qa"), "csv") == [[("art", 8)]]


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.addon("qa")
def test_an_answers_offset_may_have_a_column_of_its_own(labels, form):
    def found(*cells, column="answer_start"):
        records = [{"question": "?", "context": "party art, or art", "answers": a, column: s} for a, s in cells]
        return labels(records, reader_of("qa"), form)

    assert found(("art", 14), ("art", None), ("", -1), ("", None)) == [[("art", 14)], [("art", 6)], [], None]
    assert found((["art", "or"], [14, 11])) == [[("art", 14), ("or", 11)]]
    assert found(("art", 14), column="start") == [[("art", 14)]]
    assert found(("art", 14), column="views") == [[("art", 6)]]
    assert found(("art", -7), ("part", 14), ("cart", 0)) == [[("art", 6)], [("part", 0)], None]


def asked(*replies):
    return [{"text": text, "label": label, "answer": answer, "_input_hash": 1} for text, label, answer in replies]


ONE_QUESTION = asked(("a", "SPAM", "accept"), ("b", "SPAM", "reject"), ("c", "SPAM", "ignore"))
TWO_QUESTIONS = ONE_QUESTION + asked(("a", "AD", "accept"), ("b", "AD", "reject"))
SKIPPED = [studio("b", was_cancelled=True), studio("c") | {"annotations": []}]


def test_prodigys_binary_answers_give_the_label(labels):
    assert labels(ONE_QUESTION, CLASSES) == ["SPAM", "not SPAM", None]
    assert labels(ONE_QUESTION, reader_of("classification", labels=["HAM", "SPAM"]), "json") == ["SPAM", "HAM", None]
    assert labels(ONE_QUESTION, reader_of("classification", label="answer")) == ["accept", "reject", None]
    assert labels(TWO_QUESTIONS, CLASSES) == ["SPAM", None, None, "AD", None]


def test_label_studios_controls_give_a_class_or_a_number(labels):
    assert labels([studio("a", {"choices": ["x"]}), *SKIPPED], CLASSES, "json") == ["x", None, None]
    two = [studio("a", {"choices": ["x"]}, {"rating": 4})]
    assert labels(two, reader_of("regression", label="c1"), "json") == [4]
    with pytest.raises(InputError, match=r"the controls c0, c1\. Set `label`"):
        labels(two, CLASSES, "json")


@pytest.mark.addon("multilabel")
def test_several_choices_and_answers_give_a_list_of_labels(labels):
    multi = reader_of("multilabel")
    assert labels([studio("a", {"choices": ["x", "y"]}), *SKIPPED], multi, "json") == [["x", "y"], None, None]
    assert labels(ONE_QUESTION, multi) == [["SPAM"], [], None]
    assert labels(TWO_QUESTIONS, multi) == [["SPAM", "AD"], [], None, ["SPAM", "AD"], []]
    answers = [{"text": "a", "accept": ["x"], "answer": answer} for answer in ("accept", "reject", "ignore")]
    assert labels(answers, CLASSES) == ["x", None, None]
