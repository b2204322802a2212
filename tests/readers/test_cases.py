"""Layouts that people really use, from the task file to the rows, labels, scores and warnings.

The files in tests/cases have model-written rows.
"""

import csv
import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from seqeval import metrics as seqeval
from seqeval import scheme as schemes
from sklearn.metrics import f1_score

from lockstep.addons.qa.task import answer_score
from lockstep.data.cache import Cache
from lockstep.data.checks import doubts_about, inspect_data
from lockstep.data.overview import show_overview
from lockstep.data.prepare import Preparer
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.tasks.batch import Batch
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import Decisions
from lockstep.tasks.tokenizer import Tokenizer
from tests.readers.reading import values_of
from tests.support import corpus, encoders
from tests.support.needs import PUBLIC_DATA

CASES = Path(__file__).parents[1] / "cases"
TOPICS = ["billing", "delivery", "quality"]


@pytest.fixture
def prepare(tmp_path):
    """The splits of one task called `t`, with no model."""

    def splits(root=tmp_path, **keys):
        preparer = Preparer(root, Cache(tmp_path / "cache"), 0)
        task = preparer.task("t", TaskSpec(**keys), Tokenizer(encoders.tokenizer("bert")), Decisions(48))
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


def table(name, file):
    with (CASES / name / file).open() as lines:
        return list(csv.DictReader(lines))


def conll(name, file):
    blocks = (CASES / name / file).read_text().strip().split("\n\n")
    return [tuple(map(list, zip(*map(str.split, block.splitlines()), strict=True))) for block in blocks]


@pytest.mark.parametrize(
    "name", ["multi_hot", "multi_hot_named", "label_columns", "spacy_cats", "spacy_cats csv.yaml", "doccano_hash"]
)
def test_three_labels_however_they_are_written(case, name):
    names = ["0", "1", "2"] if name == "multi_hot" else TOPICS
    for feed, file in zip(case(*name.split()), ("train.csv", "val.csv"), strict=True):
        marks = [[int(row[topic]) for topic in TOPICS] for row in table("label_columns", file)]
        assert feed.task.labels == names and not findings(feed)
        assert truths(feed) == [[label for label, mark in zip(names, row, strict=True) if mark] for row in marks]
    decoded, f1 = guess(feed)
    predicted = [[int(label in each["prediction"]) for label in names] for each in decoded]
    assert f1 == pytest.approx(f1_score(marks, predicted, average="macro"))


def test_labels_are_split_only_where_their_parts_are_labels(feed_of):
    def feed(*cells, **keys):
        return feed_of("multilabel", [{"text": "a", "label": cell} for cell in cells], **keys)

    assert feed("C#", "F#", "C", "FOOD#PRICE").task.labels == ["C", "C#", "F#", "FOOD#PRICE"]
    assert truths(feed("a#b", labels=["a", "b"])) == [["a", "b"]]
    assert "'a b' looks like several labels joined. To split it, set tasks.t.separator: ' '" in findings(
        feed("a", "b", "a b")
    )
    assert truths(feed("a,x b", "b", separator=" ")) == [["a,x", "b"], ["b"]]


def test_a_column_per_class_keeps_its_order_and_a_label_that_no_row_has(feed_of):
    records = [{"text": "a", "z": 1, "y": 0, "x": 0}, {"text": "a", "z": 0, "y": True, "x": 0}]
    for kind, expected in (("classification", ["z", "y"]), ("multilabel", [["z"], ["y"]])):
        feed = feed_of(kind, records, label=["z", "y", "x"])
        assert (feed.task.labels, truths(feed)) == (["z", "y", "x"], expected)


def test_minus_one_is_a_class_with_a_warning_until_it_is_skipped(case):
    train, _ = case("minus_one")
    assert train.task.labels == ["-1", "0", "1", "2"] and "set tasks.t.skip_labels: ['-1']" in findings(train)
    train, _ = case("minus_one", skip_labels=[-1])
    assert truths(train) == [row["label"] for row in table("minus_one", "train.csv") if row["label"] != "-1"]
    assert not findings(train) and not findings(case("minus_one", labels=[-1, 0, 1, 2])[0])


@pytest.mark.parametrize("marker", ["#N/A", "nan", "NULL", "-100"])
def test_other_marks_of_a_missing_label(feed_of, marker):
    records = [{"text": "a", "label": label} for label in ("1", "2", marker)]
    assert f"1 rows have the label {marker!r}" in findings(feed_of("classification", records))
    assert truths(feed_of("regression", records, skip_labels=[marker])) == [1, 2]


def test_fasttext_and_zipped(case):
    lines = (CASES / "fasttext" / "train.txt").read_text().splitlines()
    expected = [tuple(line.removeprefix("__label__").split(" ", 1))[::-1] for line in lines]
    assert values(case("fasttext")[0]) == expected
    train, val = case("zipped")
    assert (len(train), len(val), train.task.labels) == (48, 12, TOPICS)


@pytest.mark.parametrize("name", ["word_rows", "index_first", "germeval", "doccano_spans"])
def test_the_same_sentences_however_they_are_written(case, name):
    for feed, file, count in zip(case(name), ("train.conll", "val.conll"), (48, 20), strict=True):
        sentences = conll("bilou", file)
        expected = [(words, [tag.replace("U-", "B-").replace("L-", "I-") for tag in tags]) for words, tags in sentences]
        assert values(feed) == expected and len(feed) == count and not findings(feed)
    decoded, f1 = guess(feed)
    assert f1 == pytest.approx(seqeval.f1_score([tags for _, tags in expected], [d["prediction"] for d in decoded]))


def test_labels_may_name_the_types_of_spans(case):
    train, _ = case("doccano_spans", labels=["PER", "LOC"])
    assert train.task.labels == ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    assert truths(train) == truths(case("word_rows")[0])


def test_a_tag_with_a_space(case):
    assert case("label_with_space")[0].task.labels == ["B-Full name", "B-LOC", "I-Full name", "I-LOC", "O"]


SCHEMES = {  # what becomes of BILOU's letters, and seqeval's name for the result
    "BILOU": ("BILU", schemes.BILOU),
    "BIOES": ("BIES", schemes.IOBES),
    "IOB2": ("BIIB", schemes.IOB2),
    "IOE2": ("IIEE", schemes.IOE2),
    "BMES": ("BMES", schemes.IOBES),
    "BMEWO": ("BMEW", schemes.IOBES),
    "IO": ("IIII", None),
}


@pytest.mark.parametrize("spelling", ["{0}-{1}", "{0}_{1}", "{1}-{0}", "{2}-{1}"])
@pytest.mark.parametrize("name", SCHEMES)
def test_entity_f1_is_seqevals_in_every_scheme_and_spelling(feed_of, name, spelling):
    letters, scheme = SCHEMES[name]
    roles = dict(zip("BILU", letters, strict=True))
    ours = {f"{r}-{k}": spelling.format(roles[r], k, roles[r].lower()) for r in roles for k in ("PER", "LOC")}
    theirs = {ours[tag]: roles[tag[0]].replace("M", "I").replace("W", "S") + tag[1:] for tag in ours}
    sentences = [*conll("bilou", "train.conll"), (["a", "b", "c"], ["B-PER", "I-PER", "L-PER"])]
    feed = feed_of("tagging", [{"tokens": words, "tags": [ours.get(t, t) for t in tags]} for words, tags in sentences])
    decoded, f1 = guess(feed)
    sides = truths(feed), [each["prediction"] for each in decoded]
    true, predicted = ([[theirs.get(tag, tag) for tag in tags] for tags in side] for side in sides)
    assert feed.task.metric == "f1" and 0.3 < f1 < 1
    assert f1 == pytest.approx(
        seqeval.f1_score(true, predicted, **{"mode": "strict", "scheme": scheme} if scheme else {})
    )


def test_tags_with_no_prefix_are_scored_by_runs_and_parts_of_speech_by_words(case, feed_of):
    _, val = case("no_prefix")
    decoded, f1 = guess(val)
    sides = truths(val), [each["prediction"] for each in decoded]
    assert val.task.metric == "f1"
    assert f1 == pytest.approx(
        seqeval.f1_score(*([[re.sub("^(..)", r"I-\1", t) for t in s] for s in x] for x in sides))
    )
    assert feed_of("tagging", [{"tokens": "a b c d", "tags": "N N O S"}]).task.metric == "accuracy"


def test_tags_that_are_numbers_ask_for_their_names(case):
    assert "give their names in order, as in tasks.t.labels" in findings(case("int_tags")[0])
    train, _ = case("int_tags", labels=["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])
    assert (train.task.metric, findings(train), truths(train)) == ("f1", "", truths(case("word_rows")[0]))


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
        true = [
            [start + (text[start] == " "), end - (text[end - 1] == " "), kind] for start, end, kind in record["label"]
        ]
        right, total = right + sum(span in true for span in found), total + len(found) + len(true)
    return f1, 2 * right / total


def test_spans_that_tags_cannot_express_count_as_missed(feed_of, caplog):
    records = [
        {"text": "Oslo's mayor, in Oslofjord.", "label": [[0, 4, "LOC"], [17, 21, "LOC"]]},
        {"text": "the Bank of Oslo", "label": [[4, 16, "ORG"], [11, 16, "LOC"]]},
        {"text": "小王在北京。", "label": [[3, 5, "LOC"]]},
        {"text": "nothing here", "label": []},
    ] * 5
    records[4::4] = [{"text": "Oslo's mayor", "label": [[0, 4, "LOC"]]}] * 4
    feed = feed_of("tagging", records)
    ours, counted = span_f1(feed, records)
    assert len(feed) == 20 and ours == pytest.approx(counted) and ours > 0.2
    assert re.search(r"a.jsonl, line 1: a span starts or ends inside a word.*Such places: 1", caplog.text)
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


def test_an_answer_near_its_offset_is_found_and_counted(case, caplog):
    rows = [row for feed in case("qa_emoji") for row in values(feed)]
    assert all(context[start:].startswith(text) for _, context, [(text, start)] in rows)
    assert re.search(r"t: 1 of \d+ rows have an answer whose `answer_start` was a few characters off", caplog.text)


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


@pytest.mark.parametrize(
    ("kind", "record", "cause"),
    [
        ("tagging", lambda i: {"tokens": "a", "tags": ["O", "B-x"][i % 2]}, r"one word.*tasks\.t\.group"),
        ("tagging", lambda i: {"tokens": "a b", "tags": "O O"}, "every word has the tag 'O'"),
        ("multilabel", lambda i: {"text": "a", "label": ["all", "ab"[i % 2]]}, "every row has the label 'all'"),
        ("classification", lambda i: {"text": "a", "label": i}, "30 labels in 30 rows"),
    ],
)
def test_doctor_names_the_cause_and_not_the_overlap(prepare, tmp_path, kind, record, cause):
    corpus.write_rows(tmp_path / "a.jsonl", map(record, range(30)))
    (verdict,) = inspect_data(prepare(kind=kind, train="a.jsonl", val="a.jsonl"))
    assert verdict.level == "FAULT" and re.search(cause, verdict.finding)


def test_the_overview_shows_an_example_of_each_task_and_its_doubts(lockstep, tmp_path, caplog):
    rows = [{"text": "Red cats", "label": "x"}, {"text": "a", "label": -1}]
    file = corpus.write_rows(tmp_path / "a.jsonl", rows)
    job = lockstep.job(f"tasks.flow.train={file}", "tasks.flow.val=null")
    with caplog.at_level("INFO"):
        show_overview(job.splits, job.plan, job.data.training_feeds)
    assert "Example of flow (a.jsonl, line 1):\n  tokens: [CLS] red cat ##s [SEP]\n  label: 'x'" in caplog.text
    assert caplog.text.count("Example of") == len(corpus.TASKS) and "red/B-COL" in caplog.text
    assert "tasks.flow.skip_labels" in caplog.text


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("classification", {"group": "id"}),
        ("tagging", {"label": ["a", "b"]}),
        ("tagging", {"separator": "#"}),
        ("mlm", {"skip_labels": [-1]}),
    ],
)
def test_a_key_that_cannot_apply_is_refused(feed_of, kind, keys):
    with pytest.raises(InputError, match=rf"tasks\.t\.{next(iter(keys))}: the kind {kind}"):
        feed_of(kind, [{"text": "a"}], **keys)


@pytest.mark.parametrize("suffix", ["arrow", "docs", "npz", "json", "crc"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "deleted"])
def test_a_damaged_cache_entry_is_built_again(case, tmp_path, suffix, damage):
    def content():
        train, _ = case("multi_hot")
        return train.survey, train.file.tokens.tolist(), [train.file[row] for row in range(len(train))]

    before = content()
    files = {file: file.read_bytes() for file in (tmp_path / "cache").glob(f"*.{suffix}")}
    for file, whole in files.items():
        half = len(whole) // 2
        file.unlink()
        if damage != "deleted":
            file.write_bytes(whole[:half] + (bytes([whole[half] ^ 1]) + whole[half + 1 :]) * (damage == "flipped"))
    assert content() == before and files == {file: file.read_bytes() for file in files} != {}
