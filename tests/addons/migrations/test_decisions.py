"""A run that began before its further rows were recorded goes on with those that it had."""

import json

import pytest

from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.settings import Settings
from lockstep.storage.checkpoints import Begun, continue_as_begun, with_begun_defaults
from lockstep.storage.saved_model import record_of
from tests.support import corpus
from tests.support.own_trainer import trainer_of

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.addon("distil", "few_examples", "update")]

OLD, NEW = (
    [{"text": f"{word} {name}", "label": name, "size": word} for word in corpus.FILLER[:2] for name in names]
    for names in (corpus.COLOURS, corpus.PLACES[:2])
)


def data_of(home, tasks, **keys):
    encoder = None if "init_from" in keys else home / "bert"
    return MultiTaskDataModule(tasks, encoder, cache_dir=home / "cache", **keys)


def saved(data, folder):
    MultiTaskModule(data).save(folder)
    return str(folder)


def begun(data, recorded=True):
    tasks = json.loads(json.dumps({name: record_of(task) for name, task in data.tasks.items()}))
    for task in () if recorded else tasks.values():
        for key in ("name_rows", "filled_in", "rehearsed"):
            del task["decided"][key]
    return Begun({}, tasks, {}, None)


def tasks_of(home, folder, rows, way, **keys):
    tasks = {"colour": {"kind": "classification", "train": rows, "text": "text", "label": "label", **keys}}
    if way == "joined":
        tasks["size"] = {"kind": "classification", "joins": "colour", "label": "size"}
    if way == "streamed":
        tasks["colour"]["streaming"] = True
    if way == "taught":
        teacher = data_of(home, tasks_of(home, folder, rows if rows is OLD else OLD + NEW, "alone"))
        tasks["colour"]["teacher"] = saved(teacher, folder / "teacher")
    return tasks


@pytest.mark.parametrize("way", ["alone", "joined", "streamed", "taught"])
@pytest.mark.parametrize("further", ["names", "old rows"])
def test_only_a_task_that_trained_alone_had_further_rows(home, tmp_path, further, way):
    if further == "names":
        tasks, keys, own = tasks_of(home, tmp_path, OLD, way, options={"prototypes": True}), {}, len(OLD)
    else:
        first = saved(data_of(home, tasks_of(home, tmp_path, OLD, "alone")), tmp_path / "first")
        tasks, keys, own = tasks_of(home, tmp_path, NEW, way), {"init_from": first, "keep_tasks": True}, len(NEW)
    today = data_of(home, tasks, **keys)
    rows = len(today.splits["train"]["colour"])
    assert own < rows == len(data_of(home, tasks, begun=begun(today), **keys).splits["train"]["colour"])

    resumed = data_of(home, tasks, begun=begun(today, recorded=False), **keys)
    again = data_of(home, tasks, begun=begun(resumed), **keys)
    module = MultiTaskModule(today)
    module.trainer = trainer_of(tmp_path, max_steps=1, enable_checkpointing=False)
    module.trainer.datamodule = today
    continue_as_begun(module, begun(today, recorded=False))  # as under the user's own Trainer
    for data in (resumed, again, today):
        assert len(data.splits["train"]["colour"]) == (rows if way == "alone" else own)


def test_an_update_rehearsed_texts_that_differ_in_punctuation_and_as_having_no_new_label(home, tmp_path):
    def tagger(*rows):
        return {"t": {"kind": "tagging", "train": [{"text": words, "label": ["O", tag]} for words, tag in rows]}}

    first = saved(data_of(home, tagger((["see", "red"], "B-A"), (["a", "red"], "B-A"))), tmp_path / "first")
    tasks, keys = tagger((["see", "red!"], "B-B")), {"init_from": first, "keep_tasks": True}
    today = data_of(home, tasks, **keys)
    resumed = data_of(home, tasks, begun=begun(today, recorded=False), **keys)
    old_rows = [data.splits["train"]["t"].parts[1] for data in (today, resumed)]
    assert [(len(feed), feed.unmarked_labels) for feed in old_rows] == [(1, ["B-B"]), (2, [])]


@pytest.mark.parametrize(("recorded", "keeps"), [({}, False), ({"protection.keep_options": True}, True)])
def test_an_update_kept_no_options(tmp_path, recorded, keeps):
    settings = Settings(tasks={"t": {"kind": "classification", "train": "a.csv"}}, init_from=tmp_path, keep_tasks=True)
    identity = {"tasks": ["t"], "keep_tasks": True, "defaults": []} | recorded
    assert with_begun_defaults(settings, Begun.of(identity, {}, tmp_path)).protection.keep_options is keeps
