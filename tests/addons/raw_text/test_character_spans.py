"""A tagger that learns from character spans: how tools save them, and how they are scored."""

import json
import re

import pytest

from lockstep.doc import Doc, Span
from lockstep.errors import InputError
from tests.readers.reading import TAGGING, WORDS, docs_in, jsonl, values_of
from tests.support import corpus
from tests.support.feeds import assert_has_the_sentences_of_bilou, guess, truths
from tests.support.needs import PUBLIC_DATA


def studio(text, *values):
    results = [{"from_name": f"c{i}", "value": value} for i, value in enumerate(values)]
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": results}]}


TEXT = "See New York."
MARKED = {"start": 4, "end": 12, "text": "New York", "labels": ["LOC"]}
SPAN = {"start": 4, "end": 12, "label": "LOC"}
TOKENS = [{"text": "See", "start": 0, "end": 3, "id": 0}]
EXPORTS = {
    "doccano.jsonl": jsonl({"text": TEXT, "label": [[4, 12, "LOC"]]}, {"text": "No", "label": []}),
    "doccano-old.jsonl": jsonl({"data": TEXT, "label": [[3, 12, "LOC"]]}, {"data": "No", "label": []}),
    "doccano-relations.jsonl": jsonl(
        {"text": TEXT, "entities": [{"label": "LOC", "start_offset": 4, "end_offset": 12}], "relations": []},
        {"text": "No", "entities": [], "relations": []},
    ),
    "studio.json": json.dumps([studio(TEXT, {"choices": ["x"]}, MARKED), studio("No")]),
    "studio-min.json": json.dumps(
        [{"text": TEXT, "label": [MARKED | {"start": 6, "end": 14}]}, {"text": "No", "label": []}]
    ),
    "studio.tsv": f"text\tlabel\n{TEXT}\t{json.dumps([MARKED])}\nNo\t[]\n",
    "prodigy.jsonl": jsonl(
        {"text": TEXT, "tokens": TOKENS, "spans": [SPAN], "answer": "accept"},
        {"text": "No", "tokens": TOKENS, "_input_hash": 1, "answer": "accept"},
    ),
    "spacy.json": json.dumps([[TEXT, {"entities": [[4, 12, "LOC"]]}], ["No", {"entities": []}]]),
    "spacy-doc.jsonl": jsonl({"text": TEXT, "tokens": TOKENS, "ents": [SPAN]}, {"text": "No", "ents": []}),
    "pandas.csv": f"text,entities\n{TEXT},\"[(4, 12, 'LOC')]\"\nNo,[]\n",
}


@pytest.mark.addon("formats")
@pytest.mark.parametrize("name", EXPORTS)
def test_character_spans_as_each_tool_exports_them(tmp_path, name):
    found = docs_in(tmp_path / name, EXPORTS[name], TAGGING)
    assert values_of(found, TAGGING) == [(["See", "New", "York", "."], ["O", "B-LOC", "I-LOC", "O"]), (["No"], ["O"])]
    assert found[0].spans == [Span(4, 12, "LOC")]
    assert [doc.text for doc in docs_in(tmp_path / name, EXPORTS[name], WORDS)] == [TEXT, "No"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": TEXT, "label": [[4, 12]]}, "expected a span"),
        ({"tokens": ["a"], "label": [[0, 1, "LOC"]]}, "need raw text"),
    ],
)
def test_a_bad_span_is_named(tmp_path, record, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        docs_in(tmp_path / "a.jsonl", jsonl(record), TAGGING)


def test_two_spans_in_one_word_do_not_count_as_overlapping(tmp_path):
    (doc,) = docs_in(
        tmp_path / "a.jsonl", jsonl({"text": "at 7pm", "label": [[3, 4, "hour"], [4, 6, "half"]]}), TAGGING
    )
    assert (doc.tags, doc.meta.remarks) == (["O", "B-half"], ())


def test_spans_are_read_as_the_same_sentences_as_tags(case):
    assert_has_the_sentences_of_bilou(case("doccano_spans"))


def test_labels_may_name_the_types_of_spans(case):
    train, _ = case("doccano_spans", labels=["PER", "LOC"])
    assert train.task.labels == ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    assert truths(train) == truths(case("word_rows")[0])


def whole_words(text, start, end):
    start, end = start + (text[start] == " "), end - (text[end - 1] == " ")
    if re.search("[一-鿿]", text):
        return start, end
    while text[start - 1 : start + 1].isalnum() and start:
        start -= 1
    while text[end - 1 : end + 1].isalnum() and end < len(text):
        end += 1
    return start, end


def span_f1(feed, records):
    """The task's F1, and one counted over character spans."""
    decoded, f1 = guess(feed)
    right = total = 0
    for record, result in zip(records, decoded, strict=True):
        found = []
        for tag, (start, end) in zip(result["prediction"], result["offsets"], strict=True):
            if tag.startswith("B-"):
                found.append([start, end, tag[2:]])
            elif tag.startswith("I-"):
                found[-1][1] = end
        text = record["text"]
        true = [[*whole_words(text, start, end), kind] for start, end, kind in record["label"]]
        right, total = right + sum(span in true for span in found), total + len(found) + len(true)
    return f1, 2 * right / total


def test_spans_that_tags_cannot_express_count_as_missed(feed_of, caplog):
    records = [
        {"text": "Oslo's mayor, in Oslofjord.", "label": [[0, 4, "LOC"]]},
        {"text": "the Bank of Oslo", "label": [[4, 16, "ORG"], [11, 16, "LOC"]]},
        {"text": "小王在北京。", "label": [[3, 5, "LOC"]]},
        {"text": "nothing here", "label": []},
    ] * 5
    feed = feed_of("tagging", records)
    ours, counted = span_f1(feed, records)
    assert len(feed) == 20 and ours == pytest.approx(counted) and ours > 0.2
    assert re.search(r"5 of 20 rows have spans that overlap.*a.jsonl, line 2", caplog.text)
    unlabelled = feed.task.encode([Doc((records[0]["text"],))])[0]
    assert (unlabelled.ids, unlabelled.picks) == (feed.file[0].ids, feed.file[0].picks)


@pytest.mark.public_data
def test_snips_spans_trains_as_it_is_and_its_f1_is_a_count_over_spans(lockstep, prepare, tmp_path):
    folder = PUBLIC_DATA / "snips_spans"
    keys = {"kind": "tagging", "train": str(folder / "train.jsonl"), "val": str(folder / "validate.jsonl")}
    records = [json.loads(line) for line in (folder / "validate.jsonl").read_text().splitlines()]
    ours, counted = span_f1(prepare(**keys)["val"]["t"], records)
    assert ours == pytest.approx(counted) and ours > 0.2
    run = lockstep.train(f"task={corpus.write_tasks(tmp_path / 't.yaml', {'t': keys})}", "trainer.max_steps=2")
    assert run.metrics["val"]["t"]["examples"] == 700


def test_mostly_empty_rows_are_doubted(feed_of):
    records = [{"text": "oslo", "label": [[0, 4, "X"]]}, *[{"text": "a red cat", "label": []}] * 3] * 5
    (doubt,) = feed_of("tagging", records).task.doubts()
    assert "15 of 20 rows have no entity" in doubt.finding and "skip_labels" in doubt.finding
