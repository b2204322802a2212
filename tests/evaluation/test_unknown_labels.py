"""A validation or test set with labels that training lacked, against scikit-learn and seqeval."""

import random

import pytest
import torch
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from sklearn.preprocessing import MultiLabelBinarizer

from lockstep import MultiTaskDataModule
from lockstep.data.loading import Loading
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.mixing import MicroBatch
from lockstep.scoring import Scoreboard
from lockstep.tasks.batch import Batch
from tests.support import corpus
from tests.support.feeds import sentence


@pytest.fixture
def val_of(prepare, tmp_path):
    def feed(kind, train, val, **keys):
        corpus.write_rows(tmp_path / "a.jsonl", train)
        corpus.write_rows(tmp_path / "b.jsonl", val)
        return prepare(kind=kind, train="a.jsonl", val="b.jsonl", **keys)["val"]["t"]

    return feed


def labelled(labels):
    return [{"text": f"the cat {number}", "label": label} for number, label in enumerate(labels)]


def scored(feed, left_out=()):
    """The set's scores, predictions and logits. The logits are random, and lean to the true tags."""
    task, batch = feed.task, Batch([feed.file[row] for row in range(len(feed))])
    rows = sum(batch.rows_per_example(task.head))
    logits = torch.randn(rows, task.outputs, generator=torch.Generator().manual_seed(0)).double()
    if task.head == "token":
        logits[range(rows), batch.target.clip(0).astype(int)] += 2.5
    board = Scoreboard(task, Ranks(), Loading(8), left_out)
    board.update(MicroBatch("t", batch, 1.0, list(range(len(feed))), step=0, part=0, last=True), logits)
    return board.compute(), list(map(task.answer, task.decode(logits, batch))), logits


@pytest.mark.parametrize("known", ["ab", "abc"])
def test_a_classifier_gets_such_rows_wrong_and_its_loss_leaves_them_out(val_of, caplog, known):
    true = random.Random(0).choices([*known, "x", "y", "z"], k=60)
    feed = val_of("classification", labelled(known), labelled([*map(str.upper, true[:5]), *true[5:]]))
    scores, predicted, logits = scored(feed)
    rows = [row for row, label in enumerate(true) if label in known]
    loss = torch.nn.functional.cross_entropy(logits[rows], torch.tensor([known.index(true[row]) for row in rows]))
    assert scores == pytest.approx(
        {
            "examples": 60,
            "loss": float(loss),
            "accuracy": sklearn.accuracy_score(true, predicted),
            "f1": sklearn.f1_score(true, predicted, average="macro", labels=["b"] if known == "ab" else None),
            "mcc": sklearn.matthews_corrcoef(true, predicted),
        }
    )
    assert caplog.text.count(f"{60 - len(rows)} of 60 rows have such a label. They count as wrong, and the loss") == 1
    only_unknown, *_ = scored(feed, left_out=rows)
    assert (only_unknown["accuracy"], only_unknown["loss"]) == (0, None)


@pytest.mark.addon("multilabel")
@pytest.mark.filterwarnings("ignore")
def test_a_label_of_several_is_missed(val_of, caplog):
    rng = random.Random(0)
    true = [rng.sample("abcxy", rng.randint(0, 2)) for _ in range(60)]
    scores, predicted, logits = scored(val_of("multilabel", labelled([["a"], ["b", "c"]]), labelled(true)))
    sides = [MultiLabelBinarizer(classes=[*"abcxy"]).fit_transform(side) for side in (true, predicted)]
    losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(sides[0][:, :3]).double())
    assert scores == pytest.approx(
        {
            "examples": 60,
            "loss": 3 * float(losses),
            "f1": sklearn.f1_score(*sides, average="macro"),
            "micro_f1": sklearn.f1_score(*sides, average="micro"),
            "accuracy": sklearn.accuracy_score(*sides),
        }
    )
    assert f"{sides[0][:, 3:].sum()} of {sides[0].sum()} labels are unknown" in caplog.text


def test_an_entity_of_a_new_type_is_missed_and_another_case_is_no_new_type(val_of, caplog):
    val = [sentence("see new/B-LOC oslo/I-LOC red/B-COL cat/B-PET dog/I-PET")] * 9
    feed = val_of("tagging", [sentence("see new/B-LOC oslo/I-LOC")], [*val, sentence("see oslo/B-loc")])
    scores, predicted, _ = scored(feed)
    true = [*(each["tags"] for each in val), ["O", "B-LOC"]]
    assert 0 < scores["f1"] == pytest.approx(seqeval.f1_score(true, predicted))
    assert scores["accuracy"] == pytest.approx(seqeval.accuracy_score(true, predicted)) and scores["loss"] > 0
    assert "the tag 'B-COL' is not in t's training data, nor is 'B-PET' or 'I-PET'. 27 of 56 tags" in caplog.text


@pytest.mark.addon("raw_text")
def test_a_span_type_in_another_case_is_the_known_one(val_of, caplog):
    train, val = ([{"text": "see oslo", "label": [[4, 8, label]]}] * 9 for label in ("LOC", "loc"))
    assert scored(val_of("tagging", train, val))[0] == scored(val_of("tagging", train, train))[0]
    assert "unknown" not in caplog.text


def test_each_new_class_of_words_counts_in_the_macro_f1(val_of):
    feed = val_of("tagging", [sentence("a/DET cat/NOUN near/ADP")], [sentence("a/DET red/ADJ cat/NOUN see/VERB")] * 5)
    scores, predicted, _ = scored(feed)
    words = [tag for tags in predicted for tag in tags]
    assert scores["f1"] == pytest.approx(sklearn.f1_score(["DET", "ADJ", "NOUN", "VERB"] * 5, words, average="macro"))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1] * 5, "line 1: the label '0' .* 10 of 10 rows .* names in place of their numbers. Choose from: a, b"),
        (["a", *(f"id {n}" for n in range(19))], "or 14 more. 19 of 20 rows .* tasks.t.label names the right column"),
        (["a", "b", "N/A"], "line 3: the label 'N/A' .* list it in tasks.t.skip_labels"),
    ],
)
def test_labels_that_cannot_be_new_classes_are_refused(val_of, labels, message):
    with pytest.raises(InputError, match=message):
        val_of("classification", labelled("ab"), labelled(labels))


def test_tags_that_are_numbers_for_names_are_refused(val_of):
    with pytest.raises(InputError, match="2 of 2 tags are unknown"):
        val_of("tagging", [sentence("see oslo/B-LOC")], [sentence("see/0 oslo/1")])


def test_a_new_label_late_in_a_training_stream_is_still_refused(home, tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.data.prepare.STREAM_SAMPLE", 4)
    file = corpus.write_rows(tmp_path / "a.jsonl", labelled("ababx"))
    task = {"kind": "classification", "train": str(file), "streaming": True, "rows": 5}
    data = MultiTaskDataModule({"t": task}, home / "bert", cache_dir=tmp_path / "cache")
    with pytest.raises(InputError, match="line 5: the label 'x' is not in"):
        list(data.train_dataloader())
