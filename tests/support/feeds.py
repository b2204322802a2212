"""A task with its rows and no model, from records or from a folder of tests/cases."""

import csv
from pathlib import Path

import pytest
import torch
import yaml
from seqeval import metrics as seqeval

from lockstep.data.cache import Cache
from lockstep.data.doubts import doubts_about
from lockstep.data.prepare import Preparer
from lockstep.tasks.batch import Batch
from lockstep.tasks.labels import Decisions
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer
from tests.readers.reading import values_of
from tests.support import corpus, encoders

CASES = Path(__file__).parents[1] / "cases"


@pytest.fixture
def prepare(tmp_path):
    """The splits of one task called `t`, with no model."""

    def splits(root=tmp_path, length=48, of_kind=(), **keys):
        preparer = Preparer(root, Cache(tmp_path / "cache"), 0)
        decided = Decisions(length, of_kind=dict(of_kind))
        task = preparer.task("t", TaskSpec(**keys), Tokenizer(encoders.tokenizer("bert")), decided)
        return preparer.splits({"t": task})

    return splits


@pytest.fixture
def case(prepare):
    def feeds(name, file="task.yaml", **changes):
        (keys,) = yaml.safe_load((CASES / name / file).read_text())["tasks"].values()
        splits = prepare(CASES / name, **keys | changes)
        return splits["train"]["t"], splits["val"]["t"]

    return feeds


@pytest.fixture
def feed_of(prepare, tmp_path):
    def feed(kind, records, **keys):
        corpus.write_rows(tmp_path / "a.jsonl", records)
        return prepare(kind=kind, train="a.jsonl", **keys)["train"]["t"]

    return feed


def truths(feed):
    """Each row's label, as the targets that the task learns from give it."""
    task, targets = feed.task, [feed.file[row].target for row in range(len(feed))]
    match task.spec.kind:
        case "regression":
            return [target for (target,) in targets]
        case "classification":
            return [task.labels[int(target)] for (target,) in targets]
    return [[task.labels[int(label)] for label in target] for target in targets]


def values(feed):
    return values_of(feed.docs, feed.docs.reader)


def findings(feed):
    return " ".join(doubt.finding for doubt in doubts_about(feed.task))


def guess(feed):
    """The predictions and F1 of logits that are mostly right."""
    task, batch = feed.task, Batch([feed.file[row] for row in range(len(feed))])
    rows = len(batch.picks) if task.head == "token" else len(feed)
    logits = torch.randn(rows, task.outputs, generator=torch.Generator().manual_seed(0)).double()
    if task.head == "token":
        logits[range(rows), batch.target.clip(0).astype(int)] += 2.5
    f1 = task.metrics()["f1"](*task.metric_inputs(logits, batch))
    return list(map(task.result, task.decode(logits, batch))), float(f1)


def conll(name, file):
    blocks = (CASES / name / file).read_text().strip().split("\n\n")
    return [tuple(map(list, zip(*map(str.split, block.splitlines()), strict=True))) for block in blocks]


def sentence(tagged):
    words, _, tags = zip(*(word.partition("/") for word in tagged.split()), strict=True)
    return {"tokens": words, "tags": [tag or "O" for tag in tags]}


def assert_has_the_sentences_of_bilou(feeds):
    """The sentences are those of the case `bilou` with IOB2 tags, and their F1 is seqeval's."""
    for feed, file, count in zip(feeds, ("train.conll", "val.conll"), (48, 20), strict=True):
        sentences = conll("bilou", file)
        expected = [(words, [tag.replace("U-", "B-").replace("L-", "I-") for tag in tags]) for words, tags in sentences]
        assert values(feed) == expected and len(feed) == count and not findings(feed)
    decoded, f1 = guess(feed)
    assert f1 == pytest.approx(seqeval.f1_score([tags for _, tags in expected], [d["prediction"] for d in decoded]))


def table(name, file):
    with (CASES / name / file).open() as lines:
        return list(csv.DictReader(lines))
