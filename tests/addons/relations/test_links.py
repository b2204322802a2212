"""Entities and their links, as doccano, Label Studio and Prodigy save them."""

import csv
import json
import re
from dataclasses import astuple

import pytest
import torch

from lockstep.data.cache import Cache
from lockstep.data.prepare import Preparer
from lockstep.doc import Link, Span
from lockstep.errors import InputError
from lockstep.model.inference import ScoredBatch
from lockstep.tasks.batch import Batch
from lockstep.tasks.labels import Decisions
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer
from tests.addons.relations.rows import linked
from tests.support import corpus, encoders

TEXT = "🙂 red cat near oslo"  # the tools run in a browser, where the emoji counts as two characters
RED, CAT, OSLO = Span(2, 5, "COLOUR"), Span(6, 9, "ANIMAL"), Span(15, 19, "PLACE")
LINKS = [Link(RED, CAT, "of"), Link(CAT, OSLO, "near"), Link(OSLO, CAT, "near")]

DOCCANO = {
    "id": 1,
    "text": TEXT,
    "entities": [
        {"id": number, "label": span.label, "start_offset": span.start + 1, "end_offset": span.end + 1}
        for number, span in enumerate([RED, CAT, OSLO])
    ],
    "relations": [
        {"id": 7, "from_id": 0, "to_id": 1, "type": "of"},
        {"id": 8, "from_id": 1, "to_id": 2, "type": "near"},
        {"id": 9, "from_id": 2, "to_id": 1, "type": "near"},
    ],
    "Comments": [],
}


def label_studio(*relations):
    regions = [
        {
            "id": name.lower(),
            "from_name": "label",
            "type": "labels",
            "value": {"start": start + 1, "end": end + 1, "text": TEXT[start:end], "labels": [name]},
        }
        for start, end, name, _ in map(astuple, (RED, CAT, OSLO))
    ]
    choice = {"id": "c", "from_name": "mood", "type": "choices", "value": {"choices": ["calm"]}}
    results = [*regions, choice, *({"type": "relation"} | each for each in relations)]
    return {"id": 1, "data": {"text": TEXT}, "annotations": [{"result": results}]}


LABEL_STUDIO = label_studio(
    {"from_id": "animal", "to_id": "colour", "direction": "left", "labels": ["of"]},
    {"from_id": "animal", "to_id": "place", "direction": "bi", "labels": ["near"]},
)


def prodigy_span(span):
    return {"start": span.start, "end": span.end, "token_start": 0, "token_end": 0, "label": span.label}


PRODIGY = {
    "text": TEXT,
    "_input_hash": 1,
    "tokens": [{"text": word, "id": number} for number, word in enumerate(TEXT.split())],
    "spans": list(map(prodigy_span, (RED, CAT, OSLO))),
    "relations": [
        {
            "head": 1,
            "child": 2,
            "head_span": prodigy_span(link.head),
            "child_span": prodigy_span(link.tail),
            "label": link.label,
        }
        for link in LINKS
    ],
    "answer": "accept",
}


@pytest.fixture
def feed_of(tmp_path):
    def feed(records, name="a.jsonl", length=48, **keys):
        if records:
            corpus.write_rows(tmp_path / name, records)
        preparer = Preparer(tmp_path, Cache(tmp_path / "cache"), 0)
        spec = TaskSpec(kind="relations", train=name, **keys)
        task = preparer.task("t", spec, Tokenizer(encoders.tokenizer("bert")), Decisions(length))
        return preparer.splits({"t": task})["train"]["t"]

    return feed


@pytest.mark.parametrize("export", [DOCCANO, LABEL_STUDIO, PRODIGY], ids=["doccano", "Label Studio", "Prodigy"])
@pytest.mark.addon("formats")
def test_each_tools_export_gives_the_same_links(feed_of, export):
    (doc,) = feed_of([export]).docs
    assert (doc.texts, doc.spans, doc.links) == ((TEXT,), [RED, CAT, OSLO], LINKS)


def test_a_table_may_hold_the_lists_in_columns_of_any_name(feed_of, tmp_path):
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [["text", "things", "arrows"], [TEXT, json.dumps(DOCCANO["entities"]), DOCCANO["relations"]]]
        csv.writer(file).writerows([*rows, ["a cat", "[]", "[]"], ["a dog", "", ""]])
    feed = feed_of(None, "a.csv", label="arrows", options={"entities": "things"})
    assert [(doc.spans, doc.links) for doc in feed.docs] == [([RED, CAT, OSLO], LINKS), ([], [])]
    assert feed.survey.skipped == 1


@pytest.mark.addon("formats")
def test_rows_that_nobody_has_linked_are_skipped_and_counted(feed_of):
    only_entities = {key: value for key, value in PRODIGY.items() if key != "relations"}
    not_annotated = {"data": {"text": "a dog"}, "annotations": []}
    feed = feed_of([PRODIGY, PRODIGY | {"answer": "ignore"}, only_entities, not_annotated, label_studio()])
    assert [doc.links for doc in feed.docs] == [LINKS, []] and feed.survey.skipped == 3


@pytest.mark.addon("formats")
def test_a_link_with_no_type_or_to_itself_is_read_with_a_warning(feed_of, caplog):
    (doc,) = feed_of([label_studio({"from_id": "animal", "to_id": "animal", "direction": "right"})]).docs
    assert doc.links == [Link(CAT, CAT, "related")]
    assert "a link with no type" in caplog.text and "from an entity to itself, which counts as missed" in caplog.text


@pytest.mark.addon("formats")
@pytest.mark.parametrize(
    ("row", "links", "counted"),
    [
        (DOCCANO | {"relations": [{"from_id": 0, "to_id": 5, "type": "of"}]}, [], "1 of 61 links with an end that"),
        (DOCCANO | {"entities": [each | {"id": 0} for each in DOCCANO["entities"]]}, [], "3 of 63 links"),
        (PRODIGY | {"spans": PRODIGY["spans"][:2]}, LINKS[:1], "2 of 63 links"),
        (
            DOCCANO | {"text": TEXT[:9]},
            LINKS[:1],
            "1 of 63 spans with no word at the offsets, dropped .*; 2 of 63 links",
        ),
    ],
)
def test_a_link_whose_end_is_no_entity_is_dropped_and_counted(feed_of, caplog, row, links, counted):
    *_, doc = feed_of([*[LABEL_STUDIO] * 20, row]).docs
    assert doc.links == links and re.search(f"t has .*{counted}.*a.jsonl, line 21", caplog.text)


@pytest.mark.addon("analysis")
def test_a_row_is_as_suspect_in_a_batch_as_on_its_own(feed_of):
    entities = [(word, word, "A") for word in range(4)]
    feed = feed_of([linked("red cat near oslo", entities[:count], (0, count - 1, "of")) for count in (2, 4, 3)])
    task, batch = feed.task, Batch([feed.file[row] for row in range(3)])
    logits = torch.randn(len(batch.picks), task.outputs, generator=torch.Generator().manual_seed(0))
    scored, suspicions = ScoredBatch(task, batch, logits), task.explainer().suspicions
    alone = [suspicions(own, own.logits, [0])[0] for own in (scored.only([row]) for row in range(3))]
    assert suspicions(scored, logits, range(3)) == pytest.approx(alone) and max(alone) < 1


def crowd(entities):
    spans = [[2 * number, 2 * number + 1, "A"] for number in range(entities)]
    return {"text": "a " * entities, "entities": spans, "relations": []}


@pytest.mark.addon("formats")
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (DOCCANO | {"relations": [[0, 1, "of"]]}, "expected links such as"),
        (DOCCANO | {"relations": [{"from_id": 0, "type": "of"}]}, "expected links such as"),
        (DOCCANO | {"entities": "cat"}, "expected entities such as"),
        (label_studio({"from_id": "animal", "to_id": "place", "direction": "up"}), "must be right, left or bi"),
        (DOCCANO | {"relations": DOCCANO["relations"] * 3400}, "10,200 links, and the limit is 10,000"),
        (crowd(5000), "5,000 entities, and the limit is 1,000"),
        (crowd(301), "one window has 301 entities, and the limit is 300"),
        (crowd(0) | {"text": "a " * 110_000}, "words, and the limit for 2 types of links is 133,152"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_line(feed_of, row, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}") as raised:
        feed_of([DOCCANO, row], length=512)
    assert len(str(raised.value)) < 400
