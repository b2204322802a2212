"""A query counts for a score only if the order of its candidates can change that score."""

import ir_measures
import pytest
import torch
from ir_measures import AP, nDCG

from lockstep.data.checks import check_data
from lockstep.errors import InputError
from lockstep.tasks.batch import Batch
from tests.support import corpus

RANKABLE = [[1, 0, 0], [0, 1], [0, 0, 1, 1], [0, 1, 0]]


def queries(grades):
    return [
        {"q": f"cat {number}", "c": [f"dog {number} {place}" for place in range(len(own))], "label": own}
        for number, own in enumerate(grades)
    ]


@pytest.fixture
def splits_of(prepare, tmp_path):
    def splits(train, val, **keys):
        corpus.write_rows(tmp_path / "a.jsonl", train)
        corpus.write_rows(tmp_path / "b.jsonl", val)
        return prepare(**{"kind": "ranking", "train": "a.jsonl", "val": "b.jsonl", "text": ["q", "c"]} | keys)

    return splits


def scores_of(splits, width=1):
    """With logits that fall from row to row, so that a ranker keeps the file's order."""
    feed = splits["val"]["t"]
    batch = Batch([feed.file[row] for row in range(len(feed))])
    logits = -torch.arange(sum(batch.rows_per_example(feed.task.head)) * width).double().view(-1, width) - 1
    metrics = feed.task.metrics()
    for metric in metrics.values():
        metric.update(*feed.task.metric_inputs(logits, batch))
    return {name: float(metric.compute()) for name, metric in metrics.items()}


def measured(measure, grades):
    judged = {str(query): dict(zip("abcd", own, strict=False)) for query, own in enumerate(grades)}
    order = {query: {name: -float(place) for place, name in enumerate(own)} for query, own in judged.items()}
    return pytest.approx(ir_measures.calc_aggregate([measure], judged, order)[measure])


@pytest.mark.parametrize("grades", [[1], [0], [1, 1], [2, 2, 2], [0, 0], [-1, 0]], ids=str)
def test_such_queries_change_no_score_and_are_counted_once(splits_of, caplog, grades):
    splits = splits_of(queries(RANKABLE), queries(RANKABLE + [grades] * 46))
    assert caplog.text.count("nothing to rank") == caplog.text.count("t skips 46 rows") == 1
    assert len(splits["val"]["t"]) == len(RANKABLE) and scores_of(splits)["map"] == measured(AP, RANKABLE)


def test_a_triplet_with_no_negative_is_skipped(splits_of, caplog):
    rows = [{"q": "red", "pos": "a cat", "neg": ["a dog"]}, {"q": "blue", "pos": "a cat", "neg": []}]
    assert len(splits_of(rows[:1], rows, text=["q", "pos", "neg"])["val"]["t"]) == 1
    assert "t skips 1 rows" in caplog.text


def test_grades_on_one_side_of_relevant_from_count_only_for_ndcg(splits_of):
    both_sides, one_side = [[1, 0, 2], [3, 1]], [[2, 3], [0, 1]]
    splits = splits_of(queries(both_sides), queries(both_sides + one_side), options={"relevant_from": 2})
    scores = scores_of(splits)
    assert scores["map"] == measured(AP(rel=2), both_sides) and scores["ndcg"] == measured(nDCG, both_sides + one_side)
    assert "a grade from 2 is relevant. They leave out a query" in splits["val"]["t"].task.note_on_scores()


def test_a_set_with_no_query_left_is_refused_and_so_is_training_on_hardly_any(splits_of):
    with pytest.raises(InputError, match=r"t.val: all 3 queries of .*b.jsonl have nothing to rank.* Check `group`"):
        splits_of(queries(RANKABLE), queries([[1], [0], [1, 1]]))
    with pytest.raises(InputError, match="46 of 50 queries have no label, or nothing to rank"):
        check_data(splits_of(queries(RANKABLE + [[1]] * 46), queries(RANKABLE)))


def test_an_embedding_counts_queries_with_no_positive_and_refuses_a_set_of_them(splits_of, caplog):
    keys = {"kind": "embedding", "label": "label"}
    splits_of(queries(RANKABLE), queries([[1], [0], [0, 0]]), **keys)
    assert caplog.text.count("t skips 2 of 3 queries that have no positive") == 1
    with pytest.raises(InputError, match=r"t\.val: no query has a label above 0"):
        splits_of(queries(RANKABLE), queries([[0], [0, 0]]), **keys)


def test_an_embedding_has_no_score_where_every_passage_is_a_positive(splits_of):
    rows = [{"q": query, "c": "a cat"} for query in corpus.COLOURS]
    scores = scores_of(splits_of(rows, rows, kind="embedding"), width=4)
    assert all(value != value for value in scores.values())
