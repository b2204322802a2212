"""What a `val` share holds out, and the scores without the rows that a set shares with training."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import yaml

from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.data import holdout
from lockstep.data.cache import Cache
from lockstep.data.checks import inspect_data
from lockstep.data.prepare import Preparer
from lockstep.errors import InputError
from lockstep.storage.saved_model import load_description
from tests.readers.reading import values_of
from tests.support import corpus, search
from tests.support.commands import EXACT, gap
from tests.support.needs import PUBLIC_DATA, with_addon

CASES = Path(__file__).parents[1] / "cases"


def case(name):
    (keys,) = yaml.safe_load((CASES / name / "task.yaml").read_text())["tasks"].values()
    return {"root": CASES / name, "t": keys}


def sides(splits, column=0):
    sets = (splits[split]["t"].docs for split in ("train", "val"))
    return [[values[column] for values in values_of(docs, docs.reader)] for docs in sets]


def lines(splits, split, name="t"):
    return {doc.meta.line for doc in splits[split][name].docs}


def numbered(count, start=0):
    return [{"text": f"red {i}", "label": "abc"[i % 3]} for i in range(start, count)]


@pytest.mark.parametrize(
    ("name", "texts", "rows"), [("duplicate_holdout", 4, 20), with_addon("search", "emb_triplet_holdout", 2, 10)]
)
def test_copies_and_a_querys_rows_stay_on_one_side(prepare, name, texts, rows):
    for seed in range(3):
        train, val = sides(prepare(split_seed=seed, **case(name)))
        assert (len(set(val)), len(val)) == (texts, rows) and not set(val) & set(train)


@pytest.mark.parametrize("streaming", [False, True])
def test_copies_are_known_in_any_case_spacing_and_punctuation_and_a_pair_in_either_order(prepare, task, streaming):
    spellings = [("red cat {}", "a"), (" RED,  Cat {}? ", "“A”"), ("a", "red\tcat {}")]
    records = [{"x": x.format(i), "y": y.format(i), "label": i % 2} for x, y in spellings for i in range(20)]
    held = lines(prepare(t=task(records, text=["x", "y"], streaming=streaming)), "val")
    assert list(Counter(line % 20 for line in held).values()) == [3] * 4


@pytest.mark.addon("qa", "search")
def test_a_pair_and_its_reverse_a_contexts_questions_and_a_querys_lists_stay_together(prepare, task):
    pairs = [{"q": f"{a} {i}", "p": f"{b} {i}"} for a, b in (("red", "blue"), ("blue", "red")) for i in range(20)]
    questions = [{"question": f"where {i}", "context": f"oslo {i % 20}", "answers": "oslo"} for i in range(40)]
    lists = [{"id": i, "q": f"red {i % 20}", "c": ["a", f"b {i}"], "label": [1, 0]} for i in range(40)]
    for records, keys in (
        (pairs, {"kind": "embedding", "text": ["q", "p"]}),
        (questions, {"kind": "qa"}),
        (lists, {"kind": "ranking", "text": ["q", "c"]}),
    ):
        held = lines(prepare(t=task(records, **keys)), "val")
        assert list(Counter(line % 20 for line in held).values()) == [2] * 4


@pytest.mark.addon("qa")
@pytest.mark.public_data
@pytest.mark.parametrize(("keys", "group"), [({}, 5), ({"split_by": "title"}, 25)])
def test_xquads_held_out_questions_have_new_contexts(prepare, keys, group):
    """The share is met within half of an average `group` of questions."""
    file = PUBLIC_DATA / "xquad_en" / "xquad.en.json"
    train, val = sides(prepare(t={"kind": "qa", "train": str(file), "val": 0.1, "streaming": True} | keys), column=1)
    assert len(set(train)) + len(set(val)) == 240 and abs(len(val) - 119) <= group / 2


def test_each_class_keeps_a_training_row_and_one_of_five_rows_is_validated(prepare):
    for seed in range(8):
        splits = prepare(split_seed=seed, **case("rare_class_holdout"))
        train, val = map(Counter, sides(splits, column=1))
        assert len(train) == 4 and val.total() == 10 and val["safety"] == 1 and val["billing"] in (4, 5)
        assert "no held-out row has the label 'legal'" in " ".join(each.finding for each in inspect_data(splits))


@pytest.mark.addon("multilabel")
def test_rare_labels_among_others_and_a_class_of_one_row_stay_in_training(prepare, task):
    records = [{"text": f"red {i}", "label": ["ab"[i % 2], *[f"rare{i // 2}"] * (i < 7)]} for i in range(30)]
    for seed in range(5):
        train, _ = sides(prepare(split_seed=seed, t=task(records, kind="multilabel", val=0.6)), column=1)
        assert len({label for labels in train for label in labels}) == 6 and len(train) == 12


def test_the_split_follows_split_seed_and_not_seed(home, task, tmp_path):
    tasks = {"t": task(numbered(60))}
    first, other_seed, other = (
        lines(MultiTaskDataModule(tasks, home / "bert", cache_dir=tmp_path / "cache", **seeds).splits, "val")
        for seeds in ({}, {"seed": 1}, {"split_seed": 1})
    )
    assert first == other_seed != other


def test_tasks_on_one_file_share_one_holdout_that_suits_them_all(prepare, task, caplog):
    records = [row | {"user": i // 4, "title": f"blue {i % 60}", "stars": i % 7} for i, row in enumerate(numbered(120))]
    topic = task(records, split_by="user")
    splits = prepare(t=topic, u=task(records, kind="regression", text="title", label="stars", val=0.1))
    held = lines(splits, "val")
    assert held == lines(splits, "val", "u") and "the largest share, 0.2" in caplog.text
    assert list(Counter((line - 1) % 60 // 4 for line in held).values()) == [8] * 3


@pytest.mark.addon("compare")
def test_compare_gives_a_task_alone_the_rows_that_it_held_out_in_the_mix(lockstep, task, tmp_path):
    from lockstep.addons.compare.command import _alone

    records = [row | {"title": f"blue {i % 30}"} for i, row in enumerate(numbered(60))]
    tasks = {"t": task(records), "u": task(records, text="title")}
    mix = lockstep.settings(f"task={corpus.write_tasks(tmp_path / 'tasks.yaml', tasks)}")
    (tmp_path / "audit.json").write_text(json.dumps({"steps": {"t": 4}, "validations": 1}))
    alone = MultiTaskDataModule(_alone(mix, "t", tmp_path))
    assert lines(alone.splits, "val") == lines(MultiTaskDataModule(mix).splits, "val") and alone.plan().active == ["t"]


def test_split_by_alone_decides_if_a_common_text_links_its_values(prepare, task, caplog):
    records = [row | {"user": i // 5} | ({} if i % 5 else {"text": "thanks"}) for i, row in enumerate(numbered(100))]
    splits = prepare(t=task(records, split_by="user"))
    assert list(Counter((line - 1) // 5 for line in lines(splits, "val")).values()) == [5] * 4
    assert len(splits["val"]["t"].shared) == 4 and "only those values are kept together" in caplog.text


@pytest.mark.addon("analysis")
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        with_addon("formats", "a.parquet", {"kind": "classification"}),
        with_addon("formats", "a.csv", {"kind": "tagging"}),
        with_addon("search", "a.csv", {"kind": "ranking", "text": ["query", "text"], "group": "query"}),
    ],
)
def test_slices_do_not_change_which_rows_a_file_has(prepare, tmp_path, name, keys):
    """A saved model knows its held-out rows by their numbers, and `evaluate` may be given other `slices`."""
    rows = [(f"query {i // 3}", f"word{i}", str(i % 3), "web") if i % 3 < 2 else ("", "", "", "web") for i in range(30)]
    frame = pd.DataFrame(rows, columns=["query", "text", "label", "channel"])
    (frame.to_parquet if name == "a.parquet" else frame.to_csv)(tmp_path / name, index=False)
    plain, sliced = (prepare(t=keys | {"train": name, "val": 0.3, "slices": each}) for each in (None, "channel"))
    assert sides(plain) == sides(sliced)
    assert plain["train"]["t"].task.survey.all_rows == sliced["train"]["t"].task.survey.all_rows


@pytest.mark.addon("analysis")
def test_a_test_set_may_have_slices_that_the_training_file_lacks(prepare, task, tmp_path):
    trained = prepare(t=task(numbered(20)))["train"]["t"]
    file = corpus.write_rows(tmp_path / "test.jsonl", [row | {"channel": "web"} for row in numbered(20)])
    trained.task.spec = trained.task.spec.model_copy(update={"test": str(file), "slices": "channel"})
    splits = Preparer(tmp_path, Cache(tmp_path / "cache"), scored=["test"]).splits({"t": trained.task}, ("test",))
    assert {doc.meta.columns["channel"] for doc in splits["test"]["t"].docs} == {"web"}


def test_a_giant_group_stays_in_training_and_a_lone_one_is_refused(prepare, task, caplog):
    copies = [{"text": "thanks", "label": "ab"[i % 2]} for i in range(70)]
    train, val = sides(prepare(t=task(copies + numbered(30))))
    assert train.count("thanks") == 70 and val and "70 of 100 rows have the same text" in caplog.text
    with pytest.raises(InputError, match=r"tasks.t.val: all 70 rows have the same text.*a file of its own"):
        prepare(t=task(copies))
    with pytest.raises(InputError, match=r"tasks.t.split_by: it needs a `val` that is a share"):
        prepare(t=task(copies, split_by="label", val=None))
    with pytest.raises(InputError, match=r"no column 'user' for `split_by`"):
        prepare(t=task(copies, split_by="user"))


def test_a_huge_stream_is_split_by_hash_and_keeps_copies_together(prepare, task, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_GROUPED_ROWS", 100)
    monkeypatch.setattr(holdout, "find_groups", None)
    train, val = sides(prepare(t=task(numbered(500) * 2, streaming=True)))
    assert not set(train) & set(val) and 140 < len(val) < 260 and len(train + val) == 1000


def test_a_saved_task_finds_its_rows_without_its_peers(home, task, tmp_path):
    def data(tasks, **keys):
        return MultiTaskDataModule(tasks, home / "bert", cache_dir=tmp_path / "cache", **keys)

    records = [row | {"title": f"blue {i % 30}"} for i, row in enumerate(numbered(60))]
    first = data({"t": task(records), "u": task(records, text="title")}, split_seed=7)
    held = lines(first.splits, "val")
    MultiTaskModule(first).save(tmp_path / "model")
    (tmp_path / "moved").mkdir()
    saved = load_description(tmp_path / "model")[1]["t"]
    saved.spec = saved.spec.model_copy(update={"train": shutil.copy(saved.spec.train, tmp_path / "moved")})
    preparer = Preparer(tmp_path, Cache(tmp_path / "other cache"), 3)
    assert lines(preparer.splits({"t": saved}, ("val",)), "val") == held
    saved.spec = saved.spec.model_copy(update={"val": 0.5})
    with pytest.raises(InputError, match="training held out 20% of the rows"):
        preparer.splits({"t": saved}, ("val",))


@pytest.mark.addon("qa", "report", "search")
def test_holdouts_and_scores_without_shared_rows_are_the_same_on_1_and_3_ranks(lockstep, tmp_path):
    """Each `test` set has three training rows, and each `val` is a share of a file with every row twice.

    Another task trains on the whole of that file, so the model has seen those rows too.
    """
    tasks, new_only = {}, []
    for module, names in ((corpus, ["flow", "where"]), (search, ["search"])):
        for name in names:
            train, new = module.rows(name, "train"), module.rows(name, "val")[:8]
            files = {"train": train * 2, "test": [*train[:2], *new[:4], train[2], *new[4:]], "new": new}
            paths = {key: str(corpus.write_rows(tmp_path / f"{name}.{key}.jsonl", rows)) for key, rows in files.items()}
            tasks[name] = module.TASKS[name] | {"train": paths["train"], "val": 0.3}
            tasks[name + "_all"] = module.TASKS[name] | {"train": paths["train"], "prob": 0}
            tasks[name + "_all"]["test"] = {"mixed": paths["test"], "new": paths["new"], "old": paths["train"]}
            new_only.append(name + "_all")
    options = (f"task={corpus.write_tasks(tmp_path / 'tasks.yaml', tasks)}", *EXACT, "mixing=round_robin")
    one, three = (lockstep.train(*options, "trainer.max_steps=6", f"trainer.devices={ranks}") for ranks in (1, 3))
    assert gap(one.weights, three.weights) < 1e-9
    assert list(one.metrics) == list(three.metrics)
    assert (one.dir / "model" / "seen.safetensors").read_bytes() == (
        three.dir / "model" / "seen.safetensors"
    ).read_bytes()
    assert one.metrics["val_unseen"] == {name: {"examples": 0} for name in ("flow", "where", "search")}
    for split in ("val", "test", "test_unseen"):
        for name, scores in one.metrics[split].items():
            assert three.metrics[split][name] == pytest.approx(scores, abs=1e-6)
    for name in new_only:
        assert one.metrics["test_unseen"][f"{name}/mixed"] == pytest.approx(
            one.metrics["test"][f"{name}/new"], abs=1e-6
        )
        assert one.metrics["test_unseen"][f"{name}/old"] == {"examples": 0}
    assert one.output.count("test overlap: 3 of 11 rows have a text") == 1
    for text in (one.output, (one.dir / "report.html").read_text()):
        assert text.count("leaves out the texts that the model has trained on") == 1
