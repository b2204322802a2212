"""Questions, contexts and answers, as data sets save them."""

import json
import re

import pytest

from lockstep.errors import InputError
from tests.readers.reading import docs_in, jsonl, reader_of, values_of
from tests.support.feeds import values

QA = reader_of("qa")


def answers_in(folder, content):
    return values_of(docs_in(folder / "a.jsonl", content, QA), QA)


def test_squad(tmp_path):
    questions = [
        {"question": "Where?", "answers": [{"text": "Rome", "answer_start": 9}]},
        {"question": "Who?", "answers": [], "is_impossible": True},
        {"question": "When?"},
    ]
    document = {"data": [{"paragraphs": [{"context": "Rome, oh Rome", "qas": questions}]}]}
    found = docs_in(tmp_path / "a.json", json.dumps(document), QA)
    assert values_of(found[:1], QA) == [("Where?", "Rome, oh Rome", [("Rome", 9)])]
    assert [(doc.meta.line, doc.meta.labelled, doc.spans) for doc in found[1:]] == [(2, True, []), (3, False, None)]


def answered(answers):
    return jsonl({"question": "Where?", "context": "In Rome", "answers": answers})


HUB_ANSWERS = {"text": ["Rome"], "answer_start": [3]}


@pytest.mark.parametrize("cell", [HUB_ANSWERS, json.dumps(HUB_ANSWERS), repr(HUB_ANSWERS), "Rome", ["Rome"]])
def test_ways_to_give_answers(tmp_path, cell):
    assert answers_in(tmp_path, answered(cell)) == [("Where?", "In Rome", [("Rome", 3)])]


BEFORE = "😀" * 12 + " é\n" * 8


@pytest.mark.parametrize(
    "start", [len(BEFORE.encode("utf-16-le")) // 2, len(BEFORE.encode()), len(BEFORE) + 8, len(BEFORE) - 2]
)
def test_offsets_in_other_units(tmp_path, start):
    record = {
        "question": "?",
        "context": f"{BEFORE}Rome{' ' * 99}Rome",
        "answers": [{"text": "Rome", "answer_start": start}],
    }
    assert answers_in(tmp_path, jsonl(record))[0][2] == [("Rome", len(BEFORE))]


def test_a_side_column_shows_the_header_above_numbered_columns(tmp_path):
    numbered = reader_of("qa", text=[0, 1], label=2)
    found = docs_in(tmp_path / "a.csv", "q,c,a,answer_start\n?,art or art,art,7\n", numbered)
    assert values_of(found, numbered) == [("?", "art or art", [("art", 7)])]


def test_an_answer_that_is_not_in_its_place_is_refused(tmp_path):
    far = {"question": "?", "context": "In Rome" + " or not" * 9, "answers": [{"text": "Rome", "answer_start": 40}]}
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: `answer_start` is 40"):
        answers_in(tmp_path, jsonl(far))
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: the answer 'Paris' is not in the context"):
        answers_in(tmp_path, answered("Paris"))


def test_an_answer_near_its_offset_is_found_and_counted(case, caplog):
    rows = [row for feed in case("qa_emoji") for row in values(feed)]
    assert all(context[start:].startswith(text) for _, context, [(text, start)] in rows)
    assert re.search(r"t: 1 of \d+ rows have an answer whose `answer_start` was a few characters off", caplog.text)
