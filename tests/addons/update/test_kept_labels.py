"""An update from a file with other labels keeps the old ones."""

import json
import shutil

import pytest
import torch

import lockstep as package
from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.data.checks import inspect_data
from lockstep.errors import InputError
from lockstep.mixing import Draw
from tests.support import corpus
from tests.support.own_trainer import trainer_of

pytestmark = pytest.mark.filterwarnings("ignore")

OLD = sorted(corpus.COLOURS)


def places(*names, count=12):
    rows = [{"text": f"{word} {name}", "label": name} for word in corpus.FILLER for name in names]
    return rows[:count]


def update(home, model, name="colour", kind="classification", rehearse=True, **keys):
    tasks = {name: {"kind": kind, **keys}}
    return MultiTaskDataModule(tasks, init_from=model, keep_tasks=True, rehearse=rehearse, cache_dir=home / "cache")


def training_labels(data, name="colour"):
    feed = data.splits["train"][name]
    examples = feed.load(Draw(name, len(feed), 0, len(feed))).collate(range(len(feed))).examples
    return [feed.task.labels[int(example.target[0])] for example in examples]


@pytest.fixture(scope="module")
def first(home, tmp_path_factory):
    """A model of the three colours."""
    sets = {split: home / f"colour.{split}.jsonl" for split in ("train", "val")}
    data = MultiTaskDataModule({"colour": {"kind": "classification", **sets}}, home / "bert", cache_dir=home / "cache")
    MultiTaskModule(data).save(folder := tmp_path_factory.mktemp("first") / "model")
    return folder


def test_the_old_labels_stay_with_their_rows_and_their_validation_set(home, first):
    data = update(home, first, train=places("oslo"))
    assert data.tasks["colour"].labels == ["oslo", *OLD]
    assert training_labels(data) == ["oslo"] * 12 + [row["label"] for row in corpus.rows("colour", "train")]
    assert len(data.splits["val"]["colour/earlier"]) == corpus.VAL_ROWS


def test_the_checks_of_labels_count_all_training_rows_and_all_validation_sets(home, tmp_path):
    sets = {"train": home / "colour.train.jsonl", "val": 0.3}
    data = MultiTaskDataModule({"colour": {"kind": "classification", **sets}}, home / "bert", cache_dir=home / "cache")
    MultiTaskModule(data).save(tmp_path / "model")
    rows = [*places("oslo"), {"text": "just one red", "label": "red"}]
    verdicts = inspect_data(update(home, tmp_path / "model", train=rows, val=0.3).splits)
    assert [each for each in verdicts if "label" in each.finding and each.level != "ok"] == []


def test_labels_drops_one_on_purpose(home, first):
    data = update(home, first, train=places("oslo"), labels=["red", "blue", "oslo"])
    assert set(training_labels(data)) == set(data.tasks["colour"].labels) == {"red", "blue", "oslo"}


def test_a_text_that_the_new_file_has_keeps_only_its_new_label(home, first):
    corrected = [row | {"label": "oslo"} for row in corpus.rows("colour", "train")[:2]]
    labels = training_labels(update(home, first, train=corrected))
    assert len(labels) == corpus.TRAIN_ROWS and labels.count("oslo") == 2


def test_a_later_update_still_finds_the_first_rows(home, first, tmp_path):
    MultiTaskModule(update(home, first, train=places("oslo"))).save(tmp_path / "second")
    again = update(home, tmp_path / "second", train=places("lima"))
    beside = update(home, tmp_path / "second", name="other", train=places("lima", "paris"))
    assert set(training_labels(again)) == {"lima", "oslo", *OLD}
    assert set(training_labels(beside)) == {"oslo", *OLD}


def test_an_old_label_in_another_case_is_that_label(home, first):
    data = update(home, first, train=[*places("oslo"), {"text": "very red", "label": "Red"}])
    assert data.tasks["colour"].labels == ["oslo", "red", "blue", "green"] and training_labels(data)[12] == "red"


@pytest.mark.addon("multilabel", "predict")
@pytest.mark.parametrize(("name", "kind"), [("colours", "multilabel"), ("places", "tagging")])
def test_a_row_that_does_not_mention_an_old_label_does_not_deny_it(home, trained, tmp_path, name, kind):
    texts = [row["text"] for row in corpus.rows(name, "train")]
    found = [set(each["prediction"]) - {"O"} for each in package.load(trained.dir).predict(name, texts)]
    inputs, old = next((text, labels) for text, labels in zip(texts, found, strict=True) if labels)
    new = "pet" if kind == "multilabel" else "B-PET"
    if kind == "tagging":
        inputs = [*inputs, "cat"]
    rows = [{"text": inputs, "label": [new] if kind == "multilabel" else ["O"] * (len(inputs) - 1) + [new]}]
    model = shutil.copytree(trained.dir / "model", tmp_path / "model")
    manifest = json.loads((model / "tasks.json").read_text())
    manifest["tasks"] = {name: manifest["tasks"][name]}
    (model / "tasks.json").write_text(json.dumps(manifest))
    data = update(home, model, name, kind, rehearse=False, train=rows)
    module = MultiTaskModule(data, lr=3e-3, protection_weight=1e-9)
    trainer_of(tmp_path, max_steps=40, enable_checkpointing=False, limit_val_batches=0).fit(module, datamodule=data)
    module.save(tmp_path / "updated")
    assert set(package.load(tmp_path / "updated").predict(name, [inputs])[0]["prediction"]) >= {*old, new}


@pytest.mark.addon("predict")
def test_the_table_compares_test_sets_on_the_old_labels(lockstep, trained, tmp_path):
    """The update trains on two texts of the earlier validation set, so neither model is scored on those.

    The earlier model has trained on the test set's last row, which is not compared either.
    """
    val = corpus.rows("colour", "val")
    rows, relabelled = val[:10] + val[12:], [row | {"label": "oslo"} for row in val[10:12]]
    seen = corpus.rows("colour", "train")[:1]
    test = corpus.write_rows(tmp_path / "test.jsonl", rows[:9] + places("oslo", count=4) + seen)
    train = corpus.write_rows(tmp_path / "train.jsonl", places("oslo", "lima", count=24)[8:] + relabelled)
    task = {"colour": {"kind": "classification", "train": str(train), "test": str(test)}}
    options = (f"task={corpus.write_tasks(tmp_path / 'new.yaml', task)}", f"init_from={trained.dir}", "keep_tasks=true")
    options += ("protection.rehearse=false", "trainer.max_steps=4", "exact=2", "trainer.limit_val_batches=0")
    one = lockstep.train(*options, "trainer.devices=2")
    before = json.loads((one.dir / "before.json").read_text())
    answers = package.load(trained.dir).predict("colour", [row["text"] for row in rows])
    right = torch.tensor([answer["prediction"] == row["label"] for answer, row in zip(answers, rows, strict=True)])
    assert before["colour (test), old labels"]["accuracy"] == pytest.approx(float(right[:9].double().mean()))
    assert before["colour/earlier"]["accuracy"] == pytest.approx(float(right.double().mean()))
    assert before["colour/earlier"]["examples"] == one.metrics["val"]["colour/earlier"]["examples"] == len(rows)
    assert "colour (test), old labels" in one.output


def test_a_regression_is_refused_if_it_would_lose_a_target(home, tmp_path):
    rows = [
        {"text": word, "warmth": number, "size": -number, "age": number % 3}
        for number, word in enumerate(corpus.FILLER)
    ]
    task = {"kind": "regression", "train": rows, "label": ["warmth", "size", "age"]}
    MultiTaskModule(MultiTaskDataModule({"looks": task}, home / "bert", cache_dir=home / "cache")).save(tmp_path / "a")
    assert update(home, tmp_path / "a", "looks", **task).tasks["looks"].labels == task["label"]
    with pytest.raises(InputError, match="would lose the earlier model's outputs age"):
        update(home, tmp_path / "a", "looks", **task | {"label": ["warmth", "size"]}).tasks.keys()
