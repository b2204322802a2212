"""The report's scores per label, against scikit-learn and seqeval, and how it shows errors."""

import html
import re
from operator import itemgetter

import numpy as np
import pytest
import torch
from seqeval.metrics import classification_report as entity_report
from sklearn.metrics import classification_report
from sklearn.preprocessing import MultiLabelBinarizer

import lockstep as package
from lockstep import Doc
from lockstep.addons.analysis.explainer import explainer_of
from lockstep.addons.analysis.recorder import Recorder
from lockstep.addons.analysis.summary import label_scores
from lockstep.addons.analysis.table import Table
from lockstep.addons.report.page import worst_errors
from lockstep.data.loading import Loading
from lockstep.distributed.ranks import Ranks
from lockstep.mixing import MicroBatch
from lockstep.model.inference import ScoredBatch
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Batch
from tests.support import corpus


def randomly_answered(lockstep, name, *options):
    """The task, its table for random logits, the logits, and the answers."""
    job = lockstep.job(lockstep.tasks(name), *options)
    feed = job.splits["val"][name]
    batch = Batch(examples_of(feed.task, list(feed.docs)))
    shape = (len(batch.picks) or len(batch.examples), feed.task.outputs)
    logits = torch.tensor(np.random.default_rng(0).normal(size=shape))
    if feed.task.head == "token":  # or hardly any entity would be right
        logits += 2 * torch.eye(shape[1])[batch.target.astype(int)]
    recorder = Recorder(Table(lockstep.new_folder(), "val", name), feed.task, Ranks(), Loading(32))
    recorder.update(
        MicroBatch(name, batch, 1.0, list(range(len(batch.examples))), 0, 0, True),
        ScoredBatch(feed.task, batch, logits),
    )
    recorder.finish()
    return feed.task, recorder.table, logits, list(map(feed.task.result, feed.task.decode(logits, batch)))


def scores_in(table):
    return {label: tuple(row.values()) for label, row in label_scores(table, np.ones(len(table), bool)).items()}


@pytest.mark.addon("multilabel")
@pytest.mark.parametrize("name", ["colour", "colours", "places"])
def test_scores_per_label_are_those_of_the_references(lockstep, name):
    task, table, _, answers = randomly_answered(lockstep, name)
    sides = [row["label"] for row in corpus.rows(name, "val")], [answer["prediction"] for answer in answers]
    if name == "colours":
        sides = [MultiLabelBinarizer(classes=task.labels).fit_transform(side) for side in sides]
    if name == "places":
        expected = entity_report(*sides, output_dict=True)
    else:
        expected = classification_report(*sides, target_names=task.labels, output_dict=True, zero_division=0)
    expected = {label: tuple(row.values()) for label, row in expected.items() if label[-3:] not in ("avg", "acy")}
    assert scores_in(table) == {label: pytest.approx(row) for label, row in expected.items()}
    assert all(0 < f1 < 1 for _, _, f1, _ in scores_in(table).values())


def test_entity_types_count_the_spans_as_they_are_widened(lockstep, tmp_path):
    rows = [{"text": "new oslofjordside", "label": [[0, 3, "A"], [4, 7, "B"]]}] * 40  # no part ends where B does
    file = corpus.write_rows(tmp_path / "a.jsonl", rows)
    _, table, *_ = randomly_answered(lockstep, "places", f"tasks.places.train={file}", f"tasks.places.val={file}")
    scores = scores_in(table)
    assert all(scores[label][1] > 0.3 and scores[label][3] == 40 for label in "AB")


@pytest.mark.addon("multilabel")
@pytest.mark.parametrize("name", ["colour", "colours", "places"])
def test_an_errors_confidence_is_that_of_its_surest_wrong_answer(lockstep, name):
    task, table, logits, answers = randomly_answered(lockstep, name)
    worst = worst_errors(table)
    assert len(worst) == 10
    for row, truth, prediction, confidence in map(itemgetter("row", "truth", "prediction", "probability"), worst):
        if name == "colour":
            wrong = logits[row].softmax(0).tolist()
        elif name == "colours":
            sure = zip(task.labels, logits[row].abs().sigmoid().tolist(), strict=True)
            wrong = [score for label, score in sure if (label in truth) != (label in prediction)]
        else:
            wrong = [answers[row]["score"][i] for i, tag in enumerate(truth) if tag != prediction[i]]
        assert confidence == pytest.approx(max(wrong))


def shown(home, row, doc, truth, prediction):
    """Both sides of a mistake of a tagger that has learnt from `row`. An underlined text stands in brackets."""
    tasks = {"t": {"kind": "tagging", "train": [row]}}
    task = package.MultiTaskDataModule(tasks, home / "bert", cache_dir=home / "cache").tasks["t"]

    def in_brackets(piece):
        bars = "".join(f"|{bar.label}{'!' * bar.wrong}" for bar in piece.bars)
        return f"[{piece.text}{bars}]" if bars else piece.text

    return ["".join(map(in_brackets, side)) for side in explainer_of(task).quote(doc, truth, prediction)[1:]]


def test_entities_are_marked_in_the_text_as_it_was_written(home):
    row, doc = {"text": "a cat", "label": [[2, 5, "L"]]}, Doc(("Ada (New York), Oslo.",))
    truth, prediction = ["B-P", "O", "B-L", "I-L", "O", "O", "B-L", "O"], ["B-P", "O", "B-L", "O", "O", "O", "O", "O"]
    assert shown(home, row, doc, truth, prediction) == [
        "[Ada|P] ([New York|L!]), [Oslo|L!].",
        "[Ada|P] ([New|L!] York), Oslo.",
    ]
    row = {"text": ["a", "walk"], "label": ["DET", "NOUN"]}
    sides = shown(home, row, Doc.from_words(row["text"]), row["label"], ["DET", "VERB"])
    assert sides == ["a [walk|NOUN!]", "a [walk|VERB!]"]


def test_a_long_text_is_cut_around_its_errors(home):
    words, truth = list(map(str, range(1001))), ["B-L" if at in (500, 800) else "O" for at in range(1001)]
    true, predicted = shown(home, {"text": words, "label": truth}, Doc.from_words(words), truth, ["O"] * 1001)
    assert predicted == " ".join(["…", *words[481:520], "…", *words[781:820], "…"])
    assert true == predicted.replace("500", "[500|L!]").replace("800", "[800|L!]")


def test_highlighted_words_and_tags_stay_text(home, tmp_path, restored_messages):
    word, kind = "<img src=x>", '"><script>'
    rows = [{"text": [word, "cat"], "label": tags} for tags in ([f"B-{kind}", "O"], ["O", f"B-{kind}"])]
    run = package.train(
        {"names": {"kind": "tagging", "train": rows, "val": rows}},
        model={"encoder": str(home / "bert")},
        data={"cache_dir": home / "cache", "num_workers": 0},
        trainer={"max_steps": 1, "accelerator": "cpu"},
        run_dir=tmp_path,
    )
    page = (run.dir / "report.html").read_text()
    assert "<script" not in page and "<img src=x" not in page and "&lt;img src=x&gt;" in page
    assert kind in map(html.unescape, re.findall(r'<span class="stack">[^<]*<b class="wrong">(.*?)</b>', page))
    assert "per entity type" in page and re.search(r"probability 0\.\d{3}", page)
