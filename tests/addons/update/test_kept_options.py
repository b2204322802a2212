"""A task that an update lists again keeps what decides how it answers."""

import logging

import pytest

from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.errors import InputError
from tests.addons.update.test_rehearsal import NEW, OLD, rows, saved, update
from tests.support import corpus

pytestmark = pytest.mark.filterwarnings("ignore")

VAL = [row | {"text": f"{row['text']} {word}"} for row in corpus.rows("colour", "val") for word in corpus.PLACES]


def colour(train, **keys):
    return {"colour": {"kind": "classification", "train": train, "text": "text", "label": "label", **keys}}


@pytest.mark.addon("confidence")
def test_abstain_stays_until_it_is_turned_off(home, tmp_path, caplog):
    other = corpus.write_rows(tmp_path / "other.jsonl", [{"text": "paris"}])
    keys = {"options": {"abstain": 0.5}, "out_of_scope": other, "val": VAL}
    first = saved(home, tmp_path / "first", colour(OLD, **keys))
    with caplog.at_level(logging.INFO, "lockstep"):
        MultiTaskModule(update(home, first, colour(NEW))).save(tmp_path / "second")
    assert "options.abstain=0.5 from init_from" in caplog.text
    task = update(home, tmp_path / "second", colour(rows(["paris"]))).tasks["colour"]
    assert (task.options.abstain, task.spec.out_of_scope) == (0.5, str(other))

    assert update(home, first, colour(NEW, options={"abstain": None})).tasks["colour"].options.abstain is None
    task = update(home, first, colour(NEW), keep_options=False).tasks["colour"]
    assert (task.options.abstain, task.spec.out_of_scope) == (None, None)
    other.unlink()
    assert update(home, first, colour(NEW)).tasks["colour"].spec.out_of_scope is None


@pytest.mark.addon("confidence")
def test_the_command_line_turns_a_kept_option_off(lockstep, home, tmp_path):
    old = saved(home, tmp_path / "old", colour(OLD, options={"abstain": 0.5}, val=VAL))
    words = (lockstep.tasks("colour"), f"init_from={old}", "keep_tasks=true")
    with pytest.raises(InputError, match=r"a threshold for 0\.5 takes"):
        lockstep.job(*words)
    assert lockstep.job(*words, "tasks.colour.options.abstain=null").data.tasks["colour"].options.abstain is None


@pytest.mark.parametrize(
    ("of_the_run", "then", "now", "wanted"),
    [
        ({"max_length": 9}, {}, {}, (9, "right")),
        ({}, {"max_length": 9, "truncate": False}, {}, (9, False)),
        ({}, {"max_length": 9, "truncate": "left"}, {"max_length": 12}, (12, "left")),
        ({}, {"max_length": 9}, {"truncate": False}, (9, False)),
        ({}, {}, {"max_length": 12}, (12, "right")),
    ],
)
def test_a_long_text_is_cut_as_before(home, tmp_path, of_the_run, then, now, wanted):
    data = MultiTaskDataModule(colour(OLD, **then), home / "bert", cache_dir=home / "cache", **of_the_run)
    MultiTaskModule(data).save(tmp_path / "old")
    decided = update(home, tmp_path / "old", colour(NEW, **now)).tasks["colour"].decided
    assert (decided.max_length, decided.truncate) == wanted


@pytest.mark.addon("multilabel")
def test_an_option_with_a_value_per_label_is_kept_label_by_label(home, tmp_path):
    thresholds = {"red": 0.1, "green": 0.2, "blue": 0.3}
    old = saved(home, tmp_path / "old", colour(OLD, kind="multilabel", options={"threshold": thresholds}))
    keys = {"labels": ["red", "green", "oslo", "lima"], "options": {"threshold": {"green": 0.7, "oslo": 0.8}}}
    task = update(home, old, colour(NEW, kind="multilabel", **keys)).tasks["colour"]
    assert task.thresholds == {"red": 0.1, "green": 0.7, "oslo": 0.8, "lima": 0.5}


def test_the_positive_class_stays_while_there_are_two(home, tmp_path):
    old = saved(home, tmp_path / "old", colour(NEW, options={"positive": "lima"}))
    assert update(home, old, colour(NEW[:4])).tasks["colour"].options.positive == "lima"
    assert update(home, old, colour(OLD)).tasks["colour"].options.positive is None


@pytest.mark.addon("relations")
def test_relations_go_on_linking_the_entities_that_their_joined_task_finds(home, tmp_path):
    from tests.addons.relations.rows import record

    train = corpus.rows_from(record)("links", "train")
    marks, links = {"kind": "spans", "train": train}, {"kind": "relations", "train": train}
    old = saved(home, tmp_path / "old", {"marks": marks | {"max_length": 16}, "links": links | {"joins": "marks"}})
    task = update(home, old, {"marks": marks, "links": links}).tasks["links"]
    assert (task.joined.name, task.max_length) == ("marks", 16)
    with pytest.raises(InputError, match="List marks too"):
        update(home, old, {"links": links})
