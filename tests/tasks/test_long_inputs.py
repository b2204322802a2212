"""An input over `max_length` is read whole, in windows that give one answer, or cut where the user says."""

import copy
import json
import logging
import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import lockstep as package
from lockstep.data.checks import check_data
from lockstep.data.deciding import decide
from lockstep.data.overview import show_overview
from lockstep.distributed.ranks import Ranks
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.model.heads import output_scale
from lockstep.model.inference import infer
from lockstep.model.pretrained import Pretrained
from lockstep.step.loss import StepLoss
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.classification import Classification
from lockstep.tasks.long_inputs import fitted
from tests.support import corpus, encoders, search

CASES = Path(__file__).parents[1] / "cases"
THIRDS = ["red cat near old oslo " * 8, "the blue dog see lima " * 8, "where is very new paris " * 8]  # 40 tokens each
LONG = "".join(THIRDS)


@pytest.fixture(scope="module")
def job(lockstep):
    return lockstep.job(lockstep.tasks(*corpus.present("colour", "pair", "colours", "amount")))


def encoded(task, *texts):
    return task.encode([Doc(texts)])[0]


def sentence_folder(folder, size, length):
    """Make the encoder in `folder` a sentence-transformers model with this `max_seq_length`."""
    return encoders.with_sentence_modules(folder, "mean", False, size, length)


# Windows and cuts


@given(st.integers(0, 90), st.integers(0, 90), st.integers(2, 30))
def test_a_pairs_windows_fit_and_hold_every_token_and_all_of_a_short_side(first, second, room):
    texts = [list(range(first)), list(range(100, 100 + second))]
    windows = fitted(texts, room, False)
    assert all(len(left) + len(right) <= room for left, right in windows)
    assert len(windows) <= max(1, math.ceil(max(first, second) / (room // 2)))
    for side, ids in enumerate(texts):
        assert list(dict.fromkeys(token for window in windows for token in window[side])) == ids
        if len(ids) <= room // 2:
            assert all(window[side] == ids for window in windows)


@given(st.integers(0, 60), st.integers(0, 60), st.sampled_from(["right", "left"]))
def test_pairs_are_cut_as_transformers_cuts_them(job, first, second, side):
    task, texts = copy.copy(job.network.tasks["pair"]), ("red " * first + "a", "blue " * second + "a")
    task.decided = replace(task.decided, truncate=side)
    stock = copy.deepcopy(task.tokenizer.pretrained)
    stock.truncation_side = side
    expected, example = stock(*texts, truncation=True, max_length=48), encoded(task, *texts)
    assert (example.ids, example.types) == (expected["input_ids"], expected["token_type_ids"])
    assert example.truncated == (first + second + 5 > 48)


def test_middle_keeps_both_ends():
    assert fitted([list(range(10))], 5, "middle") == [[[0, 1, 2, 8, 9]]]
    assert fitted([[20], list(range(10))], 5, "middle") == [[[20], [0, 1, 8, 9]]]


@pytest.mark.addon("export")
@pytest.mark.parametrize("name", corpus.present("colour", "colours", "pair", "amount"))
def test_the_logits_are_those_of_a_stock_model_on_each_window_pooled(job, name):
    from lockstep.addons.export.huggingface import plain_model

    network, task = job.network.eval(), job.network.tasks[name]
    short = ["a cat"] if name in ("pair", "amount") else []
    inputs = task.tokenizer.pretrained(THIRDS, short * 3 or None, return_tensors="pt")
    factor, offset = (each.float() for each in output_scale(task))
    windows = (plain_model(network, name)(**inputs).logits - offset) / factor
    wanted = windows.mean(0) if name == "amount" else windows.exp().mean(0).log()
    batch = Batch([encoded(task, "red", *short), encoded(task, LONG, *short)])
    assert batch.rows_per_example(task.head) == [1, 1] and not batch.examples[1].truncated
    assert torch.allclose(network(name, batch)[1], wanted, atol=1e-5)
    assert torch.allclose(infer(network, [(name, batch)], "32-true", 50)[0].logits[1].float(), wanted, atol=1e-5)


@pytest.mark.addon("search")
def test_each_window_of_a_passage_has_its_prefix_and_the_vector_has_unit_length(lockstep, home):
    network = lockstep.job(search.write(home)).network.eval()
    task = network.tasks["search"]
    whole, parts = Batch([encoded(task, LONG)]), Batch([encoded(task, third) for third in THIRDS])
    assert whole.same_tokens(parts)
    wanted = torch.nn.functional.normalize(network("search", parts).sum(0), dim=0)
    assert torch.allclose(network("search", whole), wanted[None], atol=1e-6)


# The defaults


@pytest.mark.addon("predict")
@pytest.mark.parametrize(
    ("keys", "length", "side"),
    [
        ([], 48, False),
        (["data.max_length=9"], 9, "left"),
        (["tasks.colour.max_length=9"], 9, "left"),
        (["data.max_length=9", "tasks.colour.truncate=false"], 9, False),
        (["tasks.colour.truncate=middle"], 48, "middle"),
    ],
)
def test_only_a_length_that_is_set_cuts_and_on_the_tokenizers_side(lockstep, tmp_path, keys, length, side):
    config = encoders.build("bert", tmp_path / "encoder") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"truncation_side": "left"}))
    job = lockstep.job(lockstep.tasks("colour"), f"model.encoder={config.parent}", *keys)
    job.model.save(tmp_path / "model")
    model = package.load(tmp_path / "model")
    task = model.network.tasks["colour"]
    assert (task.max_length, task.decided.truncate) == (length, side)
    assert model.predict("colour", [LONG])[0].get("truncated", False) == bool(side)


@pytest.mark.addon("search")
def test_the_default_length_is_the_encoders_within_the_token_budget(lockstep, home, tmp_path):
    AutoConfig.for_model("bert", max_position_embeddings=8192).save_pretrained(tmp_path)
    encoders.tokenizer("bert").save_pretrained(tmp_path)

    def lengths(*keys):
        settings, pretrained = lockstep.settings(search.write(home), *keys), Pretrained(str(tmp_path))
        return [decide(name, settings, pretrained, None, None).max_length for name in ("rerank", "search")]

    assert lengths() == [4096, 4096]
    assert lengths("tasks.rerank.max_length=8192") == [8192, 4096]
    sentence_folder(tmp_path, 16, 8192)
    assert lengths() == [4096, 8192]
    sentence_folder(tmp_path, 16, 256)
    assert lengths() == [256, 256]


def test_cut_rows_are_counted(lockstep, caplog):
    caplog.set_level(logging.INFO, "lockstep")
    job = lockstep.job(lockstep.tasks("colour", "flow"), "data.max_length=3", "tasks.flow.truncate=false")
    show_overview(job.splits, job.plan, job.data.training_feeds)
    remedy = "are cut to fit 3 tokens. To read them whole, set tasks.colour.truncate=false."
    assert [line for line in caplog.messages if "are cut" in line] == [
        f"colour: truncation: 17 of 17 train rows {remedy}",
        f"colour: truncation: 23 of 23 val rows {remedy}",
    ]


@pytest.mark.parametrize("key", ["tasks.places.truncate=left", "tasks.colour.truncate=true"])
def test_a_cut_that_cannot_work_is_refused(lockstep, key):
    with pytest.raises(InputError, match=key.partition("=")[0]):
        lockstep.job(lockstep.tasks("colour", "places"), key)


class CutsItself(Classification):
    def encode(self, docs):
        pieces = self.tokenizer.pieces([doc.text for doc in docs])
        return [Example.of([self.tokenizer.window(self.kept(ids))], [0]) for ids in pieces]

    def kept(self, ids):
        return ids[: self.max_length - 2]


class NeverCuts(CutsItself):
    def kept(self, ids):
        return ids


class Lowercases(Classification):
    def encode(self, docs):
        return super().encode([replace(doc, texts=(doc.text.lower(),)) for doc in docs])


@pytest.mark.parametrize(
    ("kind", "key", "refused"),
    [
        ("CutsItself", "truncate=left", True),
        ("CutsItself", "truncate=false", True),
        ("CutsItself", "max_length=9", False),
        ("NeverCuts", "max_length=9", True),
        ("Lowercases", "truncate=left", False),
        ("Lowercases", "truncate=false", False),
    ],
)
def test_a_key_that_a_kinds_own_encode_ignores_is_refused(lockstep, kind, key, refused):
    job = lockstep.job(lockstep.tasks("colour"), f"tasks.colour.kind={__name__}.{kind}", f"tasks.colour.{key}")
    with pytest.raises(InputError, match=f"^tasks.colour.{key.partition('=')[0]}: ") if refused else nullcontext():
        check_data(job.splits)


# Training

RUN = ("checkpoint.select=last", "mixing=round_robin", "trainer.max_steps=5", "data.batch_size=8", "model.dropout=0.1")
FLOAT64 = "trainer.precision=64-true"
BUDGET = "data.micro_batch_tokens=14"


@pytest.fixture(scope="module")
def windowed(home, tmp_path_factory):
    """Most rows fill several windows. A kind of one's own joins a classifier, and lacks some labels."""
    folder = tmp_path_factory.mktemp("windows")
    search.write(folder)
    rows = [row | {"size": i if i % 3 else None} for i, row in enumerate(corpus.rows("colour", "train"))]
    file = str(corpus.write_rows(folder / "colour.jsonl", rows))
    tasks = {"colour": {"kind": "classification", "train": file, "val": file} | corpus.WINDOWS}
    tasks["size"] = {"kind": "tests.support.plugins.Median", "joins": "colour", "label": "size"}
    for place, name in ((home, "pair"), (home, "flow"), (folder, "search"), (folder, "rerank")):
        sets = {split: str(place / f"{name}.{split}.jsonl") for split in ("train", "val")}
        tasks[name] = (corpus.TASKS | search.TASKS)[name] | sets | corpus.WINDOWS
    tasks["rerank"]["max_length"] = tasks["pair"]["max_length"] = 11
    return f"task={corpus.write_tasks(folder / 'windows.yaml', tasks)}"


@pytest.fixture(scope="module")
def alone(lockstep, windowed):
    return lockstep.train(windowed, *RUN, FLOAT64)


@pytest.mark.addon("search")
def test_no_pass_is_over_the_budget_and_joined_tasks_share_them(lockstep, windowed):
    job, sizes = lockstep.job(windowed, *RUN, BUDGET), []
    job.network.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0].ids)))
    for _, (step, *_) in zip(range(5), job.data.train_dataloader(), strict=False):
        assert max(len(micro.data.ids) for micro in step) > 14
        sizes.clear()
        loss_of = StepLoss(job.network, step, Ranks(), 0, max_tokens=14)
        for micro in step:
            loss_of._outputs(micro, ())
        assert max(sizes) <= 14 and sum(sizes) == sum(len(micro.data.ids) for micro in step)
        assert len([row for micro in step for row in micro.ids]) == step.size


@pytest.mark.addon("distil", "predict", "search")
def test_a_teacher_reads_windows_for_a_student_that_cuts(lockstep, windowed, alone):
    job = lockstep.job(windowed, f"tasks.rerank.teacher={alone.dir}", "tasks.rerank.truncate=right")
    feed, teacher = job.splits["train"]["rerank"], package.load(alone.dir).network
    batch = Batch(teacher.tasks["rerank"].encode(list(feed.docs)))
    taught = np.concatenate([feed.file[row].soft_targets for row in range(len(feed))])
    assert len(batch.lengths) > len(taught) == sum(len(feed.file[row].lengths) for row in range(len(feed)))
    assert np.allclose(taught, teacher("rerank", batch).detach(), atol=1e-5)


# With a pretrained encoder

TINY = "google/bert_uncased_L-2_H-128_A-2"


@pytest.mark.download
def test_a_verdict_at_the_end_is_learnt(lockstep, tmp_path):
    sets = {split: str(CASES / "verdict_at_the_end" / f"{split}.csv") for split in ("train", "val")}
    tasks = {"whole": {"kind": "classification"} | sets}
    for side in ("left", "middle", False):
        tasks[str(side)] = {"kind": "classification", "joins": "whole", "max_length": 128, "truncate": side}
    words = [f"task={corpus.write_tasks(tmp_path / 'tasks.yaml', tasks)}", "model=tiny", "trainer.accelerator=cpu"]
    words += ["trainer.max_steps=40", "data.batch_size=4", "trainer.check_val_every_n_epoch=null"]
    run = lockstep.run("train", *words, run_dir=tmp_path / "run")
    assert {name: scores["accuracy"] for name, scores in run.metrics["val"].items()} == dict.fromkeys(tasks, 1.0)


@pytest.mark.addon("export", "search")
@pytest.mark.download
def test_vectors_within_max_seq_length_are_those_of_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModel, AutoTokenizer

    from lockstep.addons.export.huggingface import export_task

    for part in (AutoModel, AutoTokenizer):
        part.from_pretrained(TINY).save_pretrained(tmp_path / "encoder")
    folder = sentence_folder(tmp_path / "encoder", 128, 256)
    task = {"kind": "embedding", "train": CASES / "emb_max_seq_length/train.csv", "text": ["query", "passage"]}
    data = package.MultiTaskDataModule({"search": task}, folder, cache_dir=tmp_path / "cache")
    network, feed = package.MultiTaskModule(data).network.eval(), data.splits["train"]["search"]
    texts = [text for doc in feed.docs for text in (doc.text, *(each.text for each in doc.candidates))]
    batch = Batch([encoded(feed.task, text) for text in texts])
    assert not feed.truncated and max(batch.lengths) > 128
    wanted = SentenceTransformer(str(folder), device="cpu").encode(texts)
    assert np.allclose(network("search", batch).detach(), wanted, atol=1e-5, rtol=0)
    export_task(network, "search", tmp_path / "export", "tiny", {})
    assert SentenceTransformer(str(tmp_path / "export"), device="cpu").max_seq_length == 256
