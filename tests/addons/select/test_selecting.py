"""`lockstep select`: which rows it picks, which it never does, and that the layout does not count."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import lockstep as package
from lockstep.addons.select.method import chosen_rows, expected_errors
from lockstep.data.doc_set import as_one_text
from lockstep.data.groups import bare
from tests.support import corpus

pytestmark = pytest.mark.usefixtures("restored_messages")

RANDOM = np.random.default_rng(0)
TEXTS = sorted({" ".join(RANDOM.choice(corpus.WORDS, RANDOM.integers(3, 9))) for _ in range(300)})
PILE = pd.DataFrame({"id": [f"{at:04}" for at in range(len(TEXTS))], "text": TEXTS})


@pytest.fixture
def select(home):
    def select(pile, rows, **keys):
        return package.select(pile, rows, **(keys if "run_dir" in keys else keys | {"model.encoder": home / "bert"}))

    return select


def texts_of(rows):
    return [row["text"] for row in rows]


def test_each_cluster_gives_its_middle_row_however_small_it_is():
    middles = np.eye(4, dtype=np.float32)
    blobs = [
        middle + 0.01 * RANDOM.normal(size=(size, 4)) for middle, size in zip(middles, (500, 8, 8, 8), strict=True)
    ]
    vectors = np.vstack([middles, *(np.vstack([blob, 2 * at - blob]) for blob, at in zip(blobs, middles, strict=True))])
    assert chosen_rows(vectors, np.zeros(len(vectors)), 4, seed=0) == [0, 1, 2, 3]


def test_doubted_rows_are_picked_and_are_still_spread():
    line = np.linspace(0, 1, 1000, dtype=np.float32)[:, None]
    chosen = np.array(chosen_rows(line, np.where(line[:, 0] < 0.3, 0.8, 0.01), 10, seed=0))
    assert (chosen < 300).sum() >= 8 and np.diff(chosen).min() > 15


def test_rows_that_the_encoder_cannot_tell_apart_still_give_as_many_as_were_asked_for():
    assert len(set(chosen_rows(np.repeat(np.eye(2), 10, 0), np.zeros(20), 7, seed=0))) == 7


@pytest.mark.parametrize(
    ("result", "errors"),
    [
        ({"prediction": "a", "score": 0.7, "scores": {"a": 0.7, "b": 0.3}}, 0.3),
        ({"prediction": None, "score": 0.4, "abstained": True, "scores": {"a": 0.4}}, 0.6),
        ({"prediction": ["a"], "score": [0.9], "scores": {"a": 0.9, "b": 0.4}}, 0.5),
        ({"prediction": ["O", "B-X"], "score": [1.0, 0.75]}, 0.25),
        ({"prediction": [{"start": 0}], "score": [0.5]}, 0.5),
        ({"prediction": 3.5}, 0),
    ],
)
def test_expected_errors(result, errors):
    assert expected_errors(result) == pytest.approx(errors)


def test_copies_empty_and_excluded_texts_are_never_picked(select, tmp_path, capfd):
    scoring = select(PILE[:40], 15, random=True, output=tmp_path / "scoring.csv")
    copies = [{"id": "copy", "text": f" {text.upper()}!"} for text in TEXTS[:40]]
    pile = [*PILE[:40].to_dict("records"), {"id": "empty", "text": " \u200b"}, *copies]
    rest = select(pile, 30, exclude=[tmp_path / "scoring.csv", [TEXTS[0]]])
    assert sorted(texts_of(rest)) == sorted(set(TEXTS[1:40]) - set(texts_of(scoring)))
    assert all(row == {"id": f"{TEXTS.index(row['text']):04}", "text": row["text"]} for row in rest)
    assert f"has only {len(rest)} distinct new texts" in "".join(capfd.readouterr())


def test_a_random_set_is_fair_and_ignores_the_order_of_the_file(select):
    """The file is larger than a part that is read at once, and far larger than what is held."""
    pile = [f"cat {at}" for at in range(5000)]
    drawn = texts_of(select(pile, 200, random=True))
    assert np.histogram([int(text.split()[1]) for text in drawn], 4, (0, 5000))[0].min() > 30
    assert texts_of(select(pile[::-1] + pile, 200, random=True)) == drawn
    assert len(set(texts_of(select(pile, 200, random=True, seed=1))) & set(drawn)) < 25


@pytest.mark.parametrize("name", corpus.present("colour", "colours", "places"))
def test_a_model_gets_new_rows_that_it_doubts_with_its_predictions(select, trained, name):
    model = package.load(trained.dir)
    known = [as_one_text(row["text"]) for split in ("train", "val") for row in corpus.rows(name, split)]
    rows = select(TEXTS + known, 20, run_dir=trained.dir, name=name, text="text")
    assert len(rows) == 20 and not set(map(bare, texts_of(rows))) & set(map(bare, known))
    picked, everything = (model.predict(name, texts) for texts in (texts_of(rows), TEXTS))
    assert [row["prediction"] for row in rows] == [each["prediction"] for each in picked]
    assert np.mean(list(map(expected_errors, picked))) > 1.2 * np.mean(list(map(expected_errors, everything)))
    renamed = pd.DataFrame({"id": 1, "message": [*known, TEXTS[0]]})  # the model's files keep their own columns
    earlier = [{"id": 1, "text": TEXTS[0]}]
    with pytest.raises(package.InputError, match="no new text"):
        select(renamed, 5, run_dir=trained.dir, name=name, text="message", exclude=earlier)


def test_rows_that_a_val_share_held_out_are_never_picked(select, lockstep, tmp_path):
    PILE[:60].assign(label=corpus.COLOURS * 20).to_csv(tmp_path / "first.csv", index=False)
    task = {"kind": "classification", "train": str(tmp_path / "first.csv"), "val": 0.3}
    run = lockstep.train(corpus.task_override(tmp_path, {"t": task}), "trainer.max_steps=1")
    assert sorted(texts_of(select(PILE[:70], 70, run_dir=run.dir))) == TEXTS[60:70]


def test_the_batches_change_no_bit_of_what_is_clustered(select):
    pile = [" ".join(TEXTS[at % len(TEXTS) :][: 1 + at // len(TEXTS)]) for at in range(1500)]
    with mock.patch("lockstep.addons.select.command.chosen_rows", return_value=[0]) as spy:
        for size in (3, 200):
            select(pile, 1, data={"batch_size": size})
    np.testing.assert_array_equal(*(call.args[0] for call in spy.call_args_list))


def test_the_same_rows_are_picked_on_any_layout(lockstep, trained, home, tmp_path):
    PILE.to_csv(tmp_path / "pile.csv", index=False)
    layouts = [[], ["trainer.devices=3", "data.batch_size=5", "data.micro_batch_size=2", "data.num_workers=1"]]
    for source in ([f"model.encoder={home / 'bert'}"], [f"run_dir={trained.dir}", "name=colour", "text=text"]):
        found = []
        for keys in layouts:
            (tmp_path / "next.jsonl").unlink(missing_ok=True)
            files = [f"input={tmp_path / 'pile.csv'}", f"output={tmp_path / 'next.jsonl'}"]
            lockstep.run("select", *files, "rows=60", "pool=200", *source, *keys)
            found.append([json.loads(line)["id"] for line in (tmp_path / "next.jsonl").read_text().splitlines()])
        assert found[0] == found[1] and len(set(found[0])) == 60


def test_many_columns_and_an_import_file(select, tmp_path):
    """The long name of a product does not make all its rows copies."""
    table = PILE.rename(columns={"text": "the body"}).assign(subject="cat", product="a very old dog " * 4 + "cat")
    output = tmp_path / "next.json"
    table = table[table["the body"].str.len() < 30]
    rows = select(table, 10, text=["subject", "the body", "product"], format="label_studio", output=output)
    tasks = json.loads(output.read_text())
    assert len(rows) == 10 and all("predictions" not in task for task in tasks)
    assert [{key: task["data"][key] for key in table} for task in tasks] == rows


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rows": 10_001}, "rows"),
        ({"random": True, "pool": 100}, "not for random"),
        ({"pool": 2}, "at least `rows`"),
        ({"optim.lr": 0.1}, "optim.lr has no effect"),
        ({"text": "body"}, "body"),
        ({"exclude": "nowhere.csv"}, "exclude: .*nowhere.csv"),
        ({"output": "done.csv"}, "may hold labels"),
    ],
)
def test_what_cannot_work_is_refused(select, tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    PILE.to_csv("pile.csv", index=False)
    PILE[:5].to_csv("done.csv", index=False)
    with pytest.raises(package.InputError, match=message):
        select("pile.csv", **{"rows": 5} | keys)
