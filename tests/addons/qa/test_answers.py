"""Questions, contexts and answers, as data sets save them."""

import json
import re

import pytest

from lockstep.errors import InputError
from tests.readers.reading import docs_in, jsonl, reader_of, values_of
from tests.support.feeds import findings, values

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


def asked(context, *answers):
    return {"question": "?", "context": context, "answers": [{"text": t, "answer_start": at} for t, at in answers]}


GOOD, FAR = asked("In Rome", ("Rome", 3)), "In Rome" + " or not" * 9


def test_a_few_bad_answers_are_mended_or_dropped_and_no_question_becomes_unanswerable(feed_of, caplog):
    bad = [asked(FAR, ("Rome", 40)), asked(FAR, ("Rom", 3)), asked(FAR, ("Paris", 3), ("Rome", 3))]
    feed = feed_of("qa", [*[GOOD] * 60, *bad, asked(FAR, ("Paris", 3))])
    assert {feed.task.answer(feed.task.widened(doc)) for doc in feed.docs} == {"Rome"} and not findings(feed)
    assert len(feed) == 63 and not feed.task.statistics.unanswerable
    assert re.search(r"t has 1 of 65 answers .* moved to it .*; 1 of 65 .* widened .*; 1 of 65 .* dropped", caplog.text)
    assert "skips 1 rows that have an answer that was not found in the context" in caplog.text


def test_many_answers_that_are_not_found_stop_the_run(feed_of):
    assert "20 of 40 answers whose text was not found" in findings(feed_of("qa", [GOOD, asked(FAR, ("Oslo", 3))] * 20))
    with pytest.raises(InputError, match=r"line 1: no row is left .* an answer that was not found in the context"):
        feed_of("qa", [asked(FAR, ("Oslo", 3))])


def test_a_start_may_count_words(feed_of):
    rows = [GOOD, *[asked("words " * 8 + "art or more art", ("art", 8))] * 6]
    assert "`offsets: words` fits" in findings(feed_of("qa", rows))
    assert values(feed_of("qa", rows, offsets="words"))[-1][2] == [("art", 48)]
    with pytest.raises(InputError, match="an answer has only a start"):
        feed_of("qa", rows, offsets="words_inclusive")


def test_an_answer_is_found_in_a_context_whose_accents_are_decomposed(tmp_path):
    assert answers_in(tmp_path, jsonl(asked("by Tome\u0301 now", ("Tom\u00e9", 3))))[0][2] == [("Tome\u0301", 3)]


def test_answers_that_leave_out_korean_particles_stay_as_they_are(feed_of):
    feed = feed_of(
        "qa", [asked(f"가람포{ending} 간다", ("가람포", 0)) for ending in ("에서", "에서", "의", "의", "로")]
    )
    assert {feed.task.answer(feed.task.widened(doc)) for doc in feed.docs} == {"가람포"} and not findings(feed)


def test_an_answer_near_its_offset_is_found_and_counted(case, caplog):
    rows = [row for feed in case("qa_emoji") for row in values(feed)]
    assert all(context[start:].startswith(text) for _, context, [(text, start)] in rows)
    assert re.search(r"t has 1 of \d+ answers with offsets that miss the quoted text, moved to it", caplog.text)
