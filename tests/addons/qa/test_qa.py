"""`kind: qa`: which answers it can find, and how they are scored."""

import re

import pytest
import torch

from lockstep.addons.qa.task import answer_score
from lockstep.doc import Doc, Span
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Batch


def test_an_answer_is_found_in_whichever_window_holds_it(lockstep):
    task = lockstep.job(lockstep.tasks("where")).network.tasks["where"]
    for before in (0, 9, 40):
        context = "cats " * before + "New  Oslo" + " dog" * 9
        batch = Batch(examples_of(task, [Doc(("where?", context), spans=[Span(5 * before, 5 * before + 9)])]))
        logits = torch.zeros(len(batch.picks), 2, dtype=torch.float64)
        for window, (start, end) in zip(logits.split(batch.picks_per_window), batch.target.reshape(-1, 2), strict=True):
            window[int(start), 0] = window[int(end), 1] = 30
        assert task.answer(task.decode(logits, batch)[0]) == "New  Oslo"
        assert task.loss(logits, batch) < 1e-9 and batch.weight == len(batch.lengths)


def test_an_answer_keeps_the_combining_mark_that_the_tokenizer_strips(case):
    _, val = case("qa_combining_mark")
    task, batch = val.task, Batch([val.file[row] for row in range(len(val))])
    logits = torch.zeros(len(batch.picks), 2, dtype=torch.float64)
    for window, (start, end) in zip(logits.split(batch.picks_per_window), batch.target.reshape(-1, 2), strict=True):
        window[int(start), 0] = window[int(end), 1] = 30
    assert task.metrics()["exact_match"](*task.metric_inputs(logits, batch)) == 1


def long_answers(feed_of, before=0, **keys):
    answer = "red " * 39 + "dog"
    record = {"question": "?", "context": f"{'cat ' * before}{answer}{' cat' * 70}", "answers": [answer]}
    feed = feed_of("qa", [record], **{"length": 70} | keys)
    batch = Batch([feed.file[0]])
    logits = torch.zeros(len(batch.picks), 2, dtype=torch.float64)
    for window, (start, end) in zip(logits.split(batch.picks_per_window), batch.target.reshape(-1, 2), strict=True):
        window[int(start), 0] = window[int(end), 1] = 30
    return feed, feed.task.answer(*feed.task.decode(logits, batch)) == answer


def test_an_answer_may_be_as_long_as_those_in_training(feed_of):
    for before in (0, 28, 45):
        feed, found = long_answers(feed_of, before)
        assert found and not feed.task.doubts() and not feed.truncated
    assert not long_answers(feed_of, of_kind={"most_words": 0})[1]
    for keys, key in (({"options": {"max_answer_length": 30}}, "max_answer_length"), ({"length": 32}, "max_length")):
        feed, found = long_answers(feed_of, **keys)
        assert not found and re.match(f"1 training answers have over .*{key}", feed.task.doubts()[0].finding)
    assert feed.truncated


@pytest.mark.parametrize(
    ("said", "true", "f1"),
    [
        ("北京大学", "在北京大学", 8 / 9),
        ("「東京」です。", "東京", 2 / 3),
        ("กรุง", "กรุงเทพ", 8 / 11),
        ("2008 年", "2008年", 1),
    ],
)
def test_scripts_without_spaces_are_scored_by_characters(said, true, f1):
    assert answer_score("f1", said, [true]) == pytest.approx([f1])
