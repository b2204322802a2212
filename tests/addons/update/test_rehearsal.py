"""An update rehearses a task alike whether it is joined, streamed or taught, and never on a text that it scores."""

import pytest
import torch
from lightning.pytorch import Callback

from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.errors import InputError
from lockstep.mixing import Draw
from lockstep.tasks.batch import Batch
from tests.support import corpus
from tests.support.own_trainer import trainer_of

pytestmark = pytest.mark.filterwarnings("ignore")


def rows(names, sizes=("small", "large")):
    pairs = [(word, name) for word in corpus.FILLER[:4] for name in names]
    return [
        {"text": f"{word} {name}", "label": name, "size": sizes[number % 2], "amount": number + len(names)}
        for number, (word, name) in enumerate(pairs)
    ]


OLD, NEW = rows(corpus.COLOURS), rows(["oslo", "lima"])
STREAM = {"streaming": True, "shuffle_buffer": 5}


def tasks(train, **keys):
    return {
        "colour": {"kind": "classification", "train": train, "text": "text", "label": "label", **keys},
        "size": {"kind": "classification", "joins": "colour", "label": "size"},
        "amount": {"kind": "regression", "joins": "colour", "label": "amount"},
    }


def saved(home, folder, tasks):
    MultiTaskModule(MultiTaskDataModule(tasks, home / "bert", cache_dir=home / "cache")).save(folder)
    return folder


def update(home, model, tasks, **keys):
    return MultiTaskDataModule(tasks, init_from=model, keep_tasks=True, cache_dir=home / "cache", **keys)


def epoch(data):
    """The inputs of the encoder in one pass over each task."""
    inputs = []
    for name, feed in data.training_feeds.items():
        for start in range(0, len(feed), 6):
            batch = feed.load(Draw(name, len(feed), start, min(start + 6, len(feed)), seed=0))
            inputs += [each.shared_by or {name: each} for each in batch.collate(range(len(batch.ids))).examples]
    return inputs


def texts(inputs, task):
    return sorted(each[task].doc.text for each in inputs if task in each)


def texts_of(*parts):
    return sorted(row["text"] for part in parts for row in part)


@pytest.fixture(scope="module")
def first(home, tmp_path_factory):
    return saved(home, tmp_path_factory.mktemp("first") / "model", tasks(OLD))


@pytest.mark.parametrize("joined", [True, False], ids=["joined", "alone"])
@pytest.mark.parametrize(
    ("then", "now"),
    [({}, {}), ({}, STREAM), (STREAM, {}), (STREAM | {"rows": len(OLD)}, STREAM | {"rows": len(NEW)})],
    ids=["cached", "now streamed", "then streamed", "with stated rows"],
)
def test_a_pass_has_each_old_row_once_and_joined_tasks_share_it(home, tmp_path, joined, then, now):
    listed = {name: task for name, task in tasks(NEW, **now).items() if joined or name == "colour"}
    data = update(home, saved(home, tmp_path / "old", {name: tasks(OLD, **then)[name] for name in listed}), listed)
    inputs = epoch(data)
    assert len(inputs) == len(OLD) + len(NEW) == len({each["colour"].key for each in inputs})
    assert all(texts(inputs, name) == texts_of(OLD, NEW) for name in listed)
    assert [part.is_stream for part in data.splits["train"]["colour"].parts] == [bool(now), bool(then)]


@pytest.mark.addon("distil")
def test_a_taught_task_is_rehearsed_and_may_have_unlabelled_rows_in_a_join(home, first, tmp_path):
    teacher, further = saved(home, tmp_path / "teacher", tasks(OLD + NEW)), [{"text": "paris"}]
    inputs = epoch(update(home, first, tasks(NEW, teacher=str(teacher), unlabelled=further)))
    assert texts(inputs, "colour") == texts_of(OLD, NEW, further) and texts(inputs, "size") == texts_of(OLD, NEW)


@pytest.mark.addon("distil")
def test_a_teacher_does_not_stop_the_earlier_model_from_filling_in_old_tags(home, tmp_path):
    def tagger(*tags):
        return {"places": {"kind": "tagging", "train": [{"text": ["see", "red"], "label": ["O", tag]} for tag in tags]}}

    old, teacher = saved(home, tmp_path / "a", tagger("B-COL")), saved(home, tmp_path / "b", tagger("B-COL", "B-LOC"))
    data = update(home, old, tagger("B-LOC"), teacher=teacher, rehearse=False)
    module, seen = MultiTaskModule(data), []
    distil, kept = (each for each in data.features if type(each).__name__ in ("Distillation", "KeptTasks"))
    kept.task_loss = lambda task, logits, batch: seen.append(batch) or torch.tensor(100.0)
    batch = Batch([epoch(data)[0]["places"]])
    assert distil.task_loss(data.tasks["places"], module("places", batch), batch) > 49 and len(seen) == 1


@pytest.mark.parametrize("keys", [{}, STREAM], ids=["cached", "streamed"])
@pytest.mark.parametrize("listed", [("colour", "size", "amount"), ("colour",)], ids=["listed", "kept"])
def test_no_task_rehearses_a_text_that_any_task_is_scored_on(home, tmp_path, listed, keys):
    old = saved(home, tmp_path / "old", tasks(OLD, **keys))
    new = tasks(NEW, val=[OLD[0] | {"text": f"{OLD[0]['text'].upper()}!"}], **keys)
    new["size"]["val"] = None
    new["other"] = {"kind": "classification", "train": NEW, "test": [OLD[1] | {"label": "oslo"}]}
    inputs = epoch(update(home, old, {name: new[name] for name in (*listed, "other")}))
    assert texts(inputs, "colour") == texts_of(OLD[2:], NEW)
    assert texts(inputs, "size") == texts_of(OLD[2:], NEW if "size" in listed else [])


def test_each_joined_task_is_held_to_the_earlier_model_in_their_steps(home, first, tmp_path):
    data, probed = update(home, first, tasks(NEW), num_workers=0), set()

    class Watch(Callback):
        def on_train_batch_start(self, trainer, module, step, batch_idx):
            for feature in module.features:
                probed.update(name for name, _ in feature.probes(step.task, next(iter(step)).data))

    trainer = trainer_of(tmp_path, max_steps=1, callbacks=[Watch()], enable_checkpointing=False)
    trainer.fit(MultiTaskModule(data), datamodule=data)
    assert probed == {"colour", "size"}  # the regression's new rows have another mean


def test_a_second_update_finds_the_rows_of_both_earlier_runs(home, first, tmp_path):
    MultiTaskModule(update(home, first, tasks(NEW))).save(tmp_path / "second")
    inputs = epoch(update(home, tmp_path / "second", tasks(newer := rows(["paris"], ("tiny", "huge")))))
    assert all(texts(inputs, name) == texts_of(OLD, NEW, newer) for name in ("colour", "size", "amount"))


@pytest.mark.addon("relations")
@pytest.mark.parametrize("listed", [("marks", "links"), ("marks",)], ids=["listed", "kept"])
def test_relations_are_rehearsed_beside_the_task_that_finds_their_entities(home, tmp_path, listed):
    from tests.addons.relations.rows import record

    def linked(train, names):
        both = {"marks": {"kind": "spans", "train": train}, "links": {"kind": "relations", "joins": "marks"}}
        return {name: both[name] for name in names}

    old, new = (corpus.rows_from(record)(name, "train") for name in ("old", "new"))
    key, change = ("relations", {"type": "has"}) if "links" in listed else ("entities", {"label": "THING"})
    new = [row | {key: [mark | change for mark in row[key]]} for row in new]
    model = saved(home, tmp_path / "old", linked(old, ("marks", "links")))
    inputs = epoch(data := update(home, model, linked(new, listed), num_workers=0, mixing="round_robin"))
    assert texts(inputs, "marks") == texts_of(old, new)
    assert texts(inputs, "links") == texts_of(old, new if "links" in listed else [])
    assert sum(each.keys() == {"marks", "links"} for each in inputs) == (len(old + new) if "links" in listed else 0)
    trainer_of(tmp_path, max_steps=2, enable_checkpointing=False).fit(MultiTaskModule(data), datamodule=data)


def test_balanced_class_weights_count_the_rehearsed_rows(home, first):
    assert update(home, first, tasks(NEW, class_weights="balanced")).tasks["colour"].weights.tolist() == [1] * 5


@pytest.mark.addon("confidence")
def test_abstaining_does_not_count_earlier_validation_rows_that_the_update_trains_on(home, tmp_path):
    val = [{"text": f"{one} {other}", "label": "red"} for one in corpus.FILLER for other in corpus.FILLER[:5]]
    old = saved(home, tmp_path / "old", {"colour": tasks(OLD, val=val)["colour"]})
    listed = {"colour": tasks(NEW, options={"abstain": 0.8})["colour"]}
    assert len(update(home, old, listed).splits["val"]["colour/earlier"]) == 60
    other = {"kind": "classification", "train": [*NEW, *val[:20]]}
    with pytest.raises(InputError, match="takes 50 unseen validation rows, and it has 40"):
        update(home, old, listed | {"other": other})
