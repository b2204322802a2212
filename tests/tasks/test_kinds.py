"""What each kind makes of awkward rows."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.data.loading import Loading
from lockstep.doc import Doc, Meta
from lockstep.mixing import Draw
from lockstep.scoring import Scorer
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Batch
from lockstep.tasks.labels import Survey, label_counts, labels_of
from lockstep.tasks.spec import TaskSpec
from tests.support import corpus


@pytest.fixture(scope="module")
def job(lockstep):
    return lockstep.job()


def encode(task, doc, **annotation):
    return examples_of(task, [replace(doc, **annotation, meta=Meta("file", 1, labelled=True))])[0]


def prediction(job, name, doc):
    from lockstep.addons.predict import answering

    inputs = answering.encode(job.network.tasks, [{name: doc}])
    return answering.answer(job.network, inputs)[0][name]["prediction"]


def scores(job, name):
    feeds = {name: job.splits["val"][name]}
    scorer = Scorer(job.network.eval(), Loading(7))
    board = scorer.boards(feeds)[name]
    for batch, output in scorer.read(feeds):
        board.update(batch, output.logits)
    return board.compute()


def test_forty_words_at_length_16_get_forty_tags(job):
    task, words = job.network.tasks["places"], Doc.from_words(["cats"] * 38 + ["new", "oslo"])
    example = encode(task, words, tags=["O"] * 38 + ["B-LOC", "I-LOC"])
    assert max(example.lengths) <= 16 and len(example.picks) == len(example.target) == 40
    assert task.tokenizer.pretrained.decode([example.ids[example.picks[-1]]]) == "oslo"


def test_a_word_with_no_pieces_gets_a_tag_and_shifts_nothing(job):
    task = job.network.tasks["places"]
    example = encode(task, Doc.from_words(["cats", "\u200b", "red"]), tags=["O", "O", "B-COL"])
    picked = task.tokenizer.pretrained.convert_ids_to_tokens([example.ids[pick] for pick in example.picks])
    assert picked == ["cat", "[UNK]", "red"]


def test_an_unseen_tag_warns_and_is_scored_as_missed(lockstep, tmp_path, caplog):
    val = corpus.write_rows(tmp_path / "val.jsonl", [{"text": ["a", "dog"], "label": ["O", "B-PET"]}])
    job = lockstep.job(lockstep.tasks("places"), f"tasks.places.val={val}")
    assert "val.jsonl, line 1: the tag 'B-PET'" in caplog.text
    found = scores(job, "places")
    assert found["f1"] == 0 and found["accuracy"] <= 0.5 and found["loss"] > 0


def test_masks_differ_by_row_and_pass_and_never_in_validation(lockstep, tmp_path):
    (tmp_path / "same.txt").write_text((" ".join(corpus.WORDS * 2) + "\n") * 8)
    files = [f"tasks.cloze.{split}={tmp_path / 'same.txt'}" for split in ("train", "val")]

    def masks(split, seed, draw):
        feed = lockstep.job(lockstep.tasks("cloze"), *files, f"seed={seed}").splits[split]["cloze"]
        return [tuple(example.picks) for example in feed.load(draw).collate(range(8)).examples]

    passes = [mask for index in (0, 1) for mask in masks("train", 0, Draw("cloze", 8, 0, 8, index, seed=0))]
    assert len(set(passes)) == 16 and {len(mask) for mask in passes} == {5}
    assert masks("val", 0, Draw("cloze", 8, 0, 8)) == masks("val", 1, Draw("cloze", 8, 0, 8))


def test_a_batch_with_nothing_to_mask_is_no_nan(lockstep, tmp_path):
    (tmp_path / "unknown.txt").write_text("zzz\nqqq\n")
    files = [f"tasks.cloze.{split}={tmp_path / 'unknown.txt'}" for split in ("train", "val")]
    run = lockstep.train(lockstep.tasks("cloze"), *files, "trainer.max_steps=2", "trainer.devices=2")
    assert run.metrics["val"]["cloze"] == {"examples": 2, "loss": None, "perplexity": None}
    assert all(weight.isfinite().all() for weight in run.weights.values())


def test_masked_lm_computes_logits_at_masks_only_and_stays_tied(job):
    batch = job.splits["val"]["cloze"].load(Draw("cloze", 23, 0, 7)).collate(range(7))
    assert len(job.network("cloze", batch)) == batch.weight < len(batch.ids) / 4
    decoder = job.network.head("cloze").model.get_output_embeddings()
    assert decoder.weight is job.network.encoder.model.get_input_embeddings().weight


@pytest.mark.addon("predict")
def test_each_word_and_each_mask_gets_a_prediction(job):
    assert len(prediction(job, "places", Doc.from_words(["cats"] * 38 + ["new", "oslo"]))) == 40
    assert len(prediction(job, "cloze", Doc(("the [MASK] is [MASK]",)))) == 2


def test_class_weights_weigh_the_loss_and_its_count(job):
    task = job.network.tasks["colour"]
    batch = Batch([encode(task, Doc(("a",)), labels=[label]) for label in ("red", "blue")])
    assert batch.weight == 4 and float(task.loss(torch.zeros(2, 3), batch)) == pytest.approx(4 * np.log(3))
    places = job.network.tasks["places"]
    assert np.ptp(places.weights * label_counts(places)) < 1e-9


def test_labels_are_sorted():
    survey = Survey(counts=dict.fromkeys(["10", "2", "-1"], 1))
    assert labels_of("t", TaskSpec(kind="classification", train="a.csv"), survey) == ["-1", "2", "10"]


@pytest.mark.addon("analysis", "multilabel")
def test_labels_may_be_given_by_number(lockstep, tmp_path):
    file = tmp_path / "numbers.jsonl"
    file.write_text("".join(json.dumps({"text": "a", "label": label}) + "\n" for label in ([0, 2], [])))
    options = (f"tasks.colours.train={file}", "tasks.colours.val=null", "tasks.colours.labels=[x,y,z]")
    feed = lockstep.job(lockstep.tasks("colours"), *options).splits["train"]["colours"]
    assert [list(feed.file[row].target) for row in (0, 1)] == [[0, 2], []]
    assert [feed.task.explainer().truth(doc).labels for doc in feed.docs] == [["x", "z"], []]
