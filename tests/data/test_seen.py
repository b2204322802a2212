"""A saved model's record of the texts that it has trained on, and all that asks it."""

import json
import random
import shutil
from itertools import compress

import pytest

from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.data.groups import bare
from lockstep.data.overview import show_overview
from lockstep.errors import InputError
from lockstep.row_mask import RowMask
from lockstep.storage.manifest import read_manifest
from tests.data.test_holdout import numbered
from tests.support import corpus
from tests.support.own_trainer import trainer_of


@pytest.fixture
def data(home, tmp_path):
    def of(tasks, **keys):
        return MultiTaskDataModule(tasks, home / "bert", cache_dir=tmp_path / "cache", **keys)

    return of


@pytest.fixture
def saved(tmp_path):
    """The folder of a model that has taken one step on the data."""

    def model(data, name="model", module=None):
        module = module or MultiTaskModule(data)
        trainer_of(tmp_path, max_steps=1, limit_val_batches=0).fit(module, datamodule=data)
        module.save(tmp_path / name)
        return tmp_path / name

    return model


def texts(data, split, name="t"):
    return {bare(doc.text) for doc in data.splits[split][name].docs}


def edited(records):
    """In another order, case and punctuation."""
    return [row | {"text": f"“{row['text'].upper()}”!"} for row in reversed(records)]


def test_only_case_spacing_and_punctuation_are_ignored():
    assert bare(" Where's my CARD? ") == bare("wheres my card") == bare("Where \u2019s my\u200b card…")
    assert len({bare(text) for text in (":)", ":(", "😀", "😡", "a+b", "ab", "é", "e", "")}) == 9


@pytest.mark.parametrize("streaming", [False, True])
def test_an_edited_file_keeps_its_sides_under_any_name_and_its_new_rows_get_their_share(data, saved, task, streaming):
    first = data({"t": task(numbered(60), streaming=streaming)}, split_seed=7)
    held, model = texts(first, "val"), saved(first)
    assert texts(data({"other": task(edited(numbered(60)), val=0.5)}, init_from=model), "val", "other") == held
    kept = [row for row in numbered(90)[1:] if row["text"] != "red 70"]
    grown = data({"t": task(edited(kept), streaming=streaming)}, init_from=model)
    old = {bare(row["text"]) for row in numbered(60)}
    assert texts(grown, "val") & old == held - {"red0"} and len(texts(grown, "val") - old) == 6
    assert not grown.splits["val"]["t"].shared


@pytest.mark.parametrize(("before", "after"), [("text", ["title", "text"]), (["title", "text"], "text")])
def test_an_unchanged_file_keeps_its_sides_if_other_columns_are_read(data, saved, task, before, after):
    def held_out_lines(found):
        return [doc.meta.line for doc in found.splits["val"]["t"].docs]

    rows = [row | {"title": f"lima {number}"} for number, row in enumerate(numbered(60))]
    first = data({"t": task(rows, text=before)})
    second = data({"t": task(rows, text=after)}, init_from=saved(first))
    assert held_out_lines(second) == held_out_lines(first) != held_out_lines(data({"t": task(rows, text=after)}))


def test_a_model_inherits_the_record_of_those_that_it_came_from(data, saved, task, tmp_path):
    first = saved(data({"t": task(numbered(30), val=None)}), "first")
    second = saved(data({"u": task(numbered(60, 30), val=None)}, init_from=first), "second")
    shutil.rmtree(first)
    with pytest.raises(InputError, match="has trained on every row"):
        data({"v": task(edited(numbered(60)))}, init_from=second)
    val = corpus.write_rows(tmp_path / "val.jsonl", numbered(100, 25))
    third = data({"v": task(numbered(70, 60), val=str(val))}, init_from=second)
    assert third.splits["val"]["v"].shared == set(range(45))


def test_a_module_that_trains_on_other_data_keeps_its_record_also_through_a_checkpoint(data, saved, task, tmp_path):
    first = data({"t": task(numbered(30), val=None)})
    trainer = trainer_of(tmp_path, max_steps=1, limit_val_batches=0)
    trainer.fit(MultiTaskModule(first), datamodule=first)
    trainer.save_checkpoint(checkpoint := tmp_path / "first.ckpt")
    val = str(corpus.write_rows(tmp_path / "val.jsonl", numbered(70, 20)))
    assert len(data({"t": task(numbered(60, 50), val=val)}, init_from=checkpoint).splits["val"]["t"].shared) == 20

    second = data({"t": task(numbered(60, 50), val=val)})
    model = saved(second, module=MultiTaskModule.load_from_checkpoint(checkpoint))
    assert len(second.splits["val"]["t"].shared) == 20
    assert len(data({"t": task(numbered(110, 100), val=val)}, init_from=model).splits["val"]["t"].shared) == 20


def test_a_module_that_trains_again_validates_without_its_earlier_texts_also_after_a_resume(data, task, tmp_path):
    def fit(module, found, steps, **arguments):
        trainer = trainer_of(tmp_path, max_steps=steps, val_check_interval=1, check_val_every_n_epoch=None)
        trainer.fit(module, datamodule=found, **arguments)
        return trainer

    def second():
        return data({"t": task(numbered(60, 50), val=str(corpus.write_rows(tmp_path / "val.jsonl", numbered(70, 20))))})

    first = data({"t": task(numbered(30), val=None)})
    trainer_of(tmp_path, max_steps=1, limit_val_batches=0).fit(module := MultiTaskModule(first), datamodule=first)
    fit(module, second(), 1).save_checkpoint(checkpoint := tmp_path / "second.ckpt")
    fit(resumed := MultiTaskModule(found := second()), found, 2, ckpt_path=checkpoint)
    assert module.scores["t"]["examples"] == resumed.scores["t"]["examples"] == 30
    assert resumed.network.seen == module.network.seen and len(found.splits["val"]["t"].shared) == 20


@pytest.mark.addon("confidence", "distil")
def test_abstain_is_refused_if_a_teacher_labels_its_validation_rows(lockstep, saved, data, task, tmp_path):
    teacher = saved(data({"t": task(numbered(30), val=None)}))
    val = str(corpus.write_rows(tmp_path / "val.jsonl", numbered(100, 40)))
    keys = task(numbered(30), val=val, unlabelled=val, teacher=str(teacher), options={"abstain": 0.8})
    with pytest.raises(InputError, match="takes 50 unseen validation rows, and it has 0"):
        lockstep.job(corpus.task_override(tmp_path, {"t": keys}))


def test_texts_that_were_read_without_labels_are_new_to_a_task_with_labels(data, saved, task):
    model = saved(data({"t": task(numbered(60), kind="mlm", val=None)}))
    assert texts(data({"t": task(numbered(60))}, init_from=model), "val") == texts(
        data({"t": task(numbered(60))}), "val"
    )
    with pytest.raises(InputError, match="has trained on every row"):
        data({"t": task(numbered(60), kind="mlm")}, init_from=model)


def test_a_file_of_only_the_earlier_validation_rows_is_trained_on(data, saved, task):
    first = data({"t": task(numbered(100))})
    held = [{"text": doc.text, "label": doc.labels[0]} for doc in first.splits["val"]["t"].docs]
    model = saved(first)
    assert len(data({"t": task(held)}, init_from=model).splits["train"]["t"]) == 16


def test_the_record_takes_eight_bytes_for_each_text_and_damage_is_named(data, saved, task):
    model = saved(data({"t": task(numbered(3000) * 2)}))
    content = (model / "seen.safetensors").read_bytes()
    assert 8 * 3000 < len(content) < 8 * 3000 + 1000
    for damaged in (b"", content[:-40], content[:2000] + b"x" + content[2001:]):
        (model / "seen.safetensors").write_bytes(damaged)
        with pytest.raises(InputError, match=r"seen\.safetensors is damaged"):
            data({"t": task(numbered(20))}, init_from=model)


@pytest.mark.addon("migrations", "saved_runs")
def test_a_model_without_a_record_gets_it_from_its_file_even_if_that_has_grown(data, saved, task, tmp_path, caplog):
    first = data({"t": task(numbered(60))}, split_seed=7)
    held, model = texts(first, "val"), saved(first)
    (model / "seen.safetensors").unlink()
    elsewhere = str(corpus.write_rows(tmp_path / "edited.jsonl", edited(numbered(60))))
    assert (
        texts(data({"u": {"kind": "classification", "train": elsewhere, "val": 0.2}}, init_from=model), "val", "u")
        == held
    )
    grown = data({"t": task(numbered(90))}, init_from=model)
    assert texts(grown, "val") > held and len(texts(grown, "val")) == 18 and "no record" not in caplog.text
    data({"t": task(numbered(60)[::-1])}, init_from=model)
    assert "has no record of the texts that it trained on" in caplog.text


@pytest.mark.addon("folds")
def test_folds_are_refused_on_a_file_that_the_earlier_model_has_seen_after_any_edit(
    lockstep, data, saved, task, tmp_path
):
    model = saved(data({"t": task(numbered(60))}))
    words = (f"init_from={model}", "folds=2")
    with pytest.raises(InputError, match=r"has trained on 4[78] of these 59 rows"):
        lockstep.job(corpus.task_override(tmp_path, {"u": task(edited(numbered(59)))}), *words)
    assert lockstep.job(corpus.task_override(tmp_path, {"u": task(numbered(120, 60))}), *words).splits["val"]["u"]


@pytest.mark.addon("confidence")
def test_what_is_fitted_on_validation_is_as_if_the_seen_rows_were_not_there(lockstep, tmp_path):
    rng = random.Random(0)
    rows = [corpus.classification(rng, i) for i in range(240)]
    train = rows[:120]
    known = {bare(row["text"]) for row in train}
    new = [row | {"label": "red"} if i % 9 == 0 else row for i, row in enumerate(rows[120:])]
    new = [row for row in new if bare(row["text"]) not in known]

    def options(val):
        paths = {
            key: corpus.write_rows(tmp_path / f"{key}.jsonl", each) for key, each in (("train", train), ("val", val))
        }
        keys = {"kind": "classification", "options": {"abstain": 0.8}} | {key: str(path) for key, path in paths.items()}
        return corpus.task_override(tmp_path, {"t": keys}), "trainer.max_steps=80", "optim.lr=1e-2"

    def fitted(val):
        run = lockstep.train(*options(val))
        lines = [line for line in run.output.splitlines() if "fitted on" in line]
        assert len(lines) >= 2 and f"fitted on {len(new)} validation rows" in lines[1]
        return lines[:2], json.loads((run.dir / "model" / "tasks.json").read_text())["tasks"]["t"]["calibration"]

    (lines, honest), (mixed_lines, mixed) = fitted(new), fitted(edited(train) + new)
    assert lines == mixed_lines and honest["temperature"] == pytest.approx(mixed["temperature"], rel=1e-4)
    with pytest.raises(InputError, match="takes 50 unseen validation rows, and it has 10"):
        lockstep.job(*options(train + new[:10]))


@pytest.mark.addon("evaluate")
def test_against_leaves_out_what_the_old_model_trained_on_after_its_file_has_changed(lockstep, task, tmp_path):
    def run(records, *words):
        keys = task(records, val=0.5, accept_doubts=True)  # the encoder knows neither digits nor quotation marks
        return lockstep.train(corpus.task_override(tmp_path, {"t": keys}), "trainer.max_steps=2", *words)

    old = run(numbered(60))
    trained = {bare(row["text"]) for row in numbered(60)} - held_out(old, numbered(60))
    new = run(edited(numbered(80)), "data.split_seed=1")
    seen = len(trained & held_out(new, edited(numbered(80))))
    output = lockstep.run("evaluate", f"against={old.dir}", run_dir=new.dir).output
    assert seen > 5 and f"has trained on {seen} of the 40 rows" in output


def held_out(run, records):
    mask = RowMask(read_manifest(run.dir / "model")["tasks"]["t"]["decided"]["held_out"]).mask(len(records))
    return {bare(row["text"]) for row in compress(records, mask)}


@pytest.mark.addon("export")
@pytest.mark.parametrize("kind", ["transformers", "onnx"])
def test_an_export_has_no_record_and_its_card_counts_only_training_rows(lockstep, data, saved, task, tmp_path, kind):
    model = saved(data({"t": task(numbered(60))}))
    lockstep.run("export", f"format={kind}", f"output={tmp_path / 'export'}", run_dir=model)
    assert not list((tmp_path / "export").rglob("seen*"))
    cards = [card.read_text() for card in (tmp_path / "export").rglob("README.md")]
    assert kind == "onnx" or "on 48 rows" in cards[0]


def test_tasks_on_one_file_report_their_overlap_once(data, task, tmp_path, caplog):
    val = str(corpus.write_rows(tmp_path / "val.jsonl", numbered(70, 50)))
    found = data(dict.fromkeys("abc", task(numbered(60), val=val)))
    show_overview(found.splits, found.plan(), found.training_feeds)
    assert caplog.text.count("overlap") == 1 and "a, b, c: val overlap: 10 of 20 rows" in caplog.text
