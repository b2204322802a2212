"""Label Studio's tasks that have several annotations, and its results that are about one region."""

import json
import re
from itertools import permutations

import pandas as pd
import pytest

from lockstep.addons.formats.annotators import MEDIAN, OUTVOTED, TIED
from lockstep.data.checks import check_data
from lockstep.errors import InputError
from tests.readers.reading import docs_in, label_of, reader_of
from tests.support import corpus
from tests.support.feeds import CASES
from tests.support.needs import with_addon

TEXT = "Lena of Acme left New York"
LENA, ACME, YORK, NEW_YORK = (0, 4, "PER"), (8, 12, "ORG"), (22, 26, "LOC"), (18, 26, "LOC")


def choices(*names, control="topic"):
    return [{"from_name": control, "value": {"choices": list(names)}}] if names else []


def marks(*regions, links=(), prefix=""):
    values = [{"start": a, "end": b, "text": TEXT[a:b], "labels": [label]} for a, b, label in regions]
    results = [{"id": f"{prefix}{at}", "from_name": "label", "value": value} for at, value in enumerate(values)]
    for head, tail, label, direction in links:
        ends = {"from_id": f"{prefix}{head}", "to_id": f"{prefix}{tail}"}
        results.append({"type": "relation", "labels": [label], "direction": direction} | ends)
    return results


def by_day(*results):
    """An annotation by another person on each day."""
    return [
        {"completed_by": day, "updated_at": f"2024-05-0{day}T10:00:00.5Z", "result": each}
        for day, each in enumerate(results, 1)
    ]


@pytest.fixture
def agreed(tmp_path):
    """The document for a task with these annotations, whose order in the list must not matter."""

    def doc(kind, annotations, **keys):
        data = {"text": TEXT, "question": "?", "context": TEXT}
        tasks = [{"data": data, "annotations": order} for order in permutations(annotations)]
        first, *others = docs_in(tmp_path / "a.json", json.dumps(tasks), reader_of(kind, **keys))
        for other in others:
            other.meta.line = first.meta.line
            assert other == first
        return first

    return doc


def spans(doc):
    return [(span.start, span.end, span.label) for span in doc.spans]


def test_the_majority_wins_and_a_warning_counts_the_rows(case, caplog):
    docs = sorted((doc for feed in case("ls_three_annotators") for doc in feed.docs), key=lambda doc: doc.meta.line)
    tasks = json.loads((CASES / "ls_three_annotators" / "train.json").read_text())
    votes = [[each["result"][0]["value"]["choices"][0] for each in task["annotations"]] for task in tasks]
    assert [doc.labels[0] for doc in docs] == [max(each, key=each.count) for each in votes]
    assert sum(doc.labels[0] != each[-1] for doc, each in zip(docs, votes, strict=True)) == 10
    assert f"10 of 40 rows {OUTVOTED}" in caplog.text and caplog.text.count(OUTVOTED) == 1


@pytest.mark.parametrize(
    ("votes", "winner", "remarks"),
    [("aa", "a", ()), ("ab", "b", (TIED,)), ("abc", "c", (TIED,)), ("aabc", "a", (OUTVOTED,)), ("a--", "a", ())],
)
def test_the_commonest_class_wins_and_the_newest_decides_a_tie(agreed, votes, winner, remarks):
    doc = agreed("classification", by_day(*(choices(*vote.strip("-")) for vote in votes)))
    assert (doc.labels, doc.meta.remarks) == ([winner], remarks)


def test_each_person_votes_once_and_the_ground_truth_overrules_them(agreed):
    first, second, third = by_day(choices("a"), choices("a"), choices("b"))
    doc = agreed("classification", [each | {"completed_by": 7} for each in (first, second, third)])
    assert (doc.labels, doc.meta.remarks) == (["b"], ())
    assert agreed("classification", [first, second, third | {"ground_truth": True}]).labels == ["b"]
    assert agreed("classification", [first, third | {"was_cancelled": True}]).labels == ["a"]
    undated = [{"id": 9, "result": choices("new")}, {"id": 3, "result": choices("old")}]
    assert agreed("classification", undated).labels == ["new"]


def test_only_the_control_that_is_read_counts_and_numbers_get_their_median(agreed):
    ratings = [[{"from_name": "stars", "value": {"rating": stars}}, *choices("a")] for stars in (1, 4, 5)]
    assert agreed("classification", by_day(*ratings), label="topic").meta.remarks == ()
    doc = agreed("regression", by_day(*ratings), label="stars")
    assert (doc.values, doc.meta.remarks) == ([4], (MEDIAN,))


@pytest.mark.addon("multilabel")
def test_each_of_several_labels_has_its_own_vote(agreed):
    assert agreed("multilabel", by_day(choices("a", "b"), choices("b", "c"), choices("a", "d"))).labels == ["a", "b"]
    doc = agreed("multilabel", by_day(choices(), choices(), choices("a")))
    assert (label_of(doc, reader_of("multilabel")), doc.meta.remarks) == ([], (OUTVOTED,))


@pytest.mark.addon("spans")
@pytest.mark.parametrize("kind", ["spans", "tagging"])
@pytest.mark.parametrize(
    ("ballots", "winners", "remarks"),
    [
        ([[LENA, ACME], [ACME, NEW_YORK], [LENA, YORK, (13, 17, "X")]], [LENA, ACME, YORK], (OUTVOTED,)),
        ([[NEW_YORK], [NEW_YORK], [YORK]], [NEW_YORK], (OUTVOTED,)),
        ([[], [], [LENA]], [], (OUTVOTED,)),
        ([[LENA], [(0, 5, "PER")]], [LENA], ()),  # with the space after it
        ([[LENA, NEW_YORK], [ACME, YORK]], [ACME, YORK], (TIED,)),
    ],
)
def test_each_span_has_its_own_vote(agreed, kind, ballots, winners, remarks):
    doc = agreed(kind, by_day(*(marks(*regions) for regions in ballots)))
    assert (spans(doc), doc.meta.remarks) == (winners, remarks)


@pytest.mark.addon("relations")
def test_each_link_has_its_own_vote_whatever_the_ids_and_the_order_of_the_clicks(agreed):
    annotations = by_day(
        marks(LENA, ACME, NEW_YORK, links=[(0, 1, "at", "right"), (0, 2, "from", "right")], prefix="a"),
        marks(YORK, ACME, LENA, links=[(1, 2, "at", "left"), (2, 0, "from", "bi")], prefix="b"),
        marks(LENA, ACME, NEW_YORK, links=[(1, 2, "in", "right")], prefix="a"),
    )
    doc = agreed("relations", annotations)
    assert [(link.head.start, link.label, link.tail.start) for link in doc.links] == [(0, "at", 8), (0, "from", 18)]
    assert spans(doc) == spans(agreed("spans", annotations)) == [LENA, ACME, NEW_YORK]
    assert doc.meta.remarks == (OUTVOTED,)


@pytest.mark.addon("qa")
def test_a_question_keeps_an_answer_when_all_differ(agreed):
    assert spans(agreed("qa", by_day(marks(LENA), marks(LENA), marks(ACME)))) == [(0, 4, "")]
    assert spans(agreed("qa", by_day(marks(LENA), marks(YORK), marks(ACME)))) == [(8, 12, "")]


def regions(*marked):
    return [result["value"] for result in marks(*marked)] or None


@pytest.mark.parametrize("form", ["json", "csv"])
@pytest.mark.parametrize(
    ("kind", "cells", "winner", "remark"),
    [
        ("classification", ["b", "a", "a"], "a", OUTVOTED),
        ("classification", ["b", "a", None], "b", TIED),
        ("regression", [1, 4, 5], 4, MEDIAN),
        with_addon("multilabel", "multilabel", [{"choices": ["a", "b"]}, "a", "c"], ["a"], OUTVOTED),
        with_addon("spans", "spans", [regions(LENA, ACME), regions(), regions(ACME)], ["ORG"], OUTVOTED),
    ],
)
def test_the_flat_exports_have_a_row_for_each_vote(tmp_path, form, kind, cells, winner, remark):
    rows = [{"id": 0, "text": "Nobody has looked."}]
    for number, cell in enumerate(cells):  # the newest comes first
        about = {"annotator": number + 1, "annotation_id": number, "updated_at": f"2024-05-0{9 - number}T10:00:00Z"}
        rows.append({"id": 1, "text": TEXT} | about | ({"label": cell} if cell else {}))
    rows.append(rows[1] | {"id": 2, "annotation_id": 7})
    flat = [{key: json.dumps(v) if isinstance(v, list | dict) else v for key, v in row.items()} for row in rows]
    table = pd.DataFrame(flat).rename(columns=str.title)
    content, reader = json.dumps(rows) if form == "json" else table.to_csv(index=False), reader_of(kind)
    unseen, voted, alone = docs_in(tmp_path / f"a.{form}", content, reader)
    assert (label_of(voted, reader), voted.meta.remarks) == (winner, (remark,))
    assert not unseen.meta.labelled and alone.meta.labelled and not alone.meta.remarks
    assert len(docs_in(tmp_path / f"a.{form}", content, reader.for_prediction())) == 5


def test_a_choice_about_a_region_is_not_the_texts_class(agreed):
    about_region = {"id": "0", "from_name": "mood", "value": {"start": 0, "end": 4, "text": "Lena", "choices": ["sad"]}}
    for people in (1, 2):
        assert not agreed("classification", by_day(*[[*marks(LENA), about_region]] * people)).meta.labelled
        assert agreed("classification", by_day(*[[*choices("a"), *marks(LENA), about_region]] * people)).labels == ["a"]


@pytest.mark.addon("relations")
def test_json_min_is_said_to_have_no_links(prepare):
    with pytest.raises(InputError, match=r"the file has no links\. Label Studio saves them only in its JSON export"):
        prepare(CASES / "ls_min_links", kind="relations", train="train.json")


@pytest.mark.addon("relations")
@pytest.mark.parametrize("kind", ["tagging", "spans", "relations"])
def test_a_region_with_no_label_is_dropped_and_counted(prepare, tmp_path, caplog, kind):
    tasks = [marks(LENA, ACME, NEW_YORK, links=[(0, 1, "at", "right")]) for _ in range(30)]
    tasks[1][2]["value"]["labels"] = []
    corpus.write_rows(tmp_path / "a.jsonl", [{"data": {"text": TEXT}, "annotations": by_day(each)} for each in tasks])
    check_data(splits := prepare(kind=kind, train="a.jsonl"))
    assert [len(doc.spans) for doc in splits["train"]["t"].docs] == [3, 2, *[3] * 28]
    assert re.search(r"1 of 90 \w+ with no type, dropped.*line 2", caplog.text)


@pytest.mark.addon("relations")
def test_prodigys_link_to_a_bare_token_is_dropped_and_counted(prepare, tmp_path, caplog):
    lena, acme, bare = ({"start": a, "end": b, "label": label} for a, b, label in (LENA, ACME, (13, 17, None)))
    links = [{"head_span": lena, "child_span": tail, "label": "at"} for tail in (acme, bare)]
    row = {"text": TEXT, "_input_hash": 1, "spans": [lena, acme], "relations": links[:1], "answer": "accept"}
    corpus.write_rows(tmp_path / "a.jsonl", [row] * 28 + [row | {"relations": links}])
    check_data(splits := prepare(kind="relations", train="a.jsonl"))
    assert [len(doc.links) for doc in splits["train"]["t"].docs] == [1] * 29
    assert re.search(r"1 of 30 links with an end that is no entity, dropped.*line 29", caplog.text)
