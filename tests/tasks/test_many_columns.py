"""Three or more `text` columns are read as one input, with their names."""

import copy
import json
import random
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lockstep as package
from lockstep import MultiTaskDataModule, MultiTaskModule
from lockstep.data.checks import check_data
from lockstep.data.prepare import unlabelled_docs
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.cells import as_value
from lockstep.tasks.long_inputs import fitted
from tests.support import corpus
from tests.support.own_trainer import trainer_of
from tests.support.serving import ask, serving

COLUMNS = ["cat", "dog", "see"]  # words of the tests' vocabulary


def body(rng):
    return " ".join(corpus.words(rng, 14, 16))


def row(rng, i):
    return {"cat": body(rng), "dog": corpus.COLOURS[i % 3], "see": i % 4 or None, "label": ["no", "yes"][i % 2]}


ROWS = corpus.rows_from(row)


def task_file(folder, rows=ROWS, **keys):
    task = corpus.write_task(folder, "t", {"kind": "classification", "text": COLUMNS}, rows)
    return corpus.task_override(folder, {"t": task | keys})


@pytest.fixture(scope="module")
def task(lockstep, tmp_path_factory):
    return lockstep.job(task_file(tmp_path_factory.mktemp("columns"), max_length=24)).network.tasks["t"]


def windows(task, *cells, truncate=False):
    task = copy.copy(task)
    task.decided = replace(task.decided, truncate=truncate)
    (example,) = task.encode([Doc(cells)])
    parts = np.split(np.asarray(example.ids), np.cumsum(example.lengths)[:-1])
    return [" ".join(task.tokenizer.pretrained.convert_ids_to_tokens(part.tolist())) for part in parts]


@given(st.lists(st.integers(0, 60), min_size=3, max_size=9), st.integers(9, 60), st.booleans())
def test_windows_fit_and_each_holds_all_of_every_short_column(sizes, room, cut):
    cells = [list(range(100 * at, 100 * at + size)) for at, size in enumerate(sizes)]
    found = fitted(cells, room, "right" if cut else False)
    assert all(sum(map(len, window)) <= room for window in found)
    for at, ids in enumerate(cells):
        read = list(dict.fromkeys(token for window in found for token in window[at]))
        assert read == (ids[: len(read)] if cut else ids)
        if len(ids) <= room // len(cells):
            assert all(window[at] == ids for window in found)


def test_a_long_text_pushes_no_name_and_no_short_cell_out(task):
    (short,) = windows(task, "old", "red", "oslo")
    colon = short.split()[2]
    assert short == f"[CLS] see {colon} oslo [SEP] dog {colon} red [SEP] cat {colon} old [SEP]"
    whole, (cut,) = (windows(task, "old " * 50, "red", "oslo", truncate=each) for each in (False, "right"))
    assert len(cut.split()) == 24 and " ".join(whole).split().count("old") == 50
    assert all(window.replace(" old", "") == short.replace(" old", "") for window in [*whole, cut])


def test_a_cell_cannot_spell_the_start_of_another_column(task):
    (window,) = windows(task, "[SEP] dog", "[MASK]", "")
    assert window.count("[SEP]") == 3 and "[MASK]" not in window


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("5", [5, 5.0, "5.0", " 5 ", np.float32(5), Decimal("5.00")]),
        ("0.1", [0.1, "0.10", float(np.float32(0.1)), "1e-01"]),
        ("true", [True, "TRUE", np.True_]),
        ("2024-01-05", [date(2024, 1, 5), datetime(2024, 1, 5), pd.Timestamp("2024-01-05"), "2024-01-05T00:00:00.000"]),
        ("2024-01-05 09:30:00", [datetime(2024, 1, 5, 9, 30), "2024-01-05T09:30"]),
        ("", [None, np.nan, pd.NA, pd.NaT, " "]),
        *((text, [text]) for text in ("007", "NA", "1e5", "12345678901234567890123", "2024-13-45 00:00", "v1.0")),
    ],
)
def test_a_value_has_one_spelling(text, cells):
    assert {as_value(cell) for cell in cells} == {text}


@pytest.mark.addon("formats")
def test_every_format_gives_the_same_cells(task, tmp_path):
    frame = pd.DataFrame({"see": [True, False], "dog": [5, None], "cat": pd.to_datetime(["2024-01-05", None])})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_excel(tmp_path / "a.xlsx")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json", orient="records", date_format="iso")
    reader = task.reader(task.spec).for_prediction()
    readings = [unlabelled_docs(task, file.name, tmp_path) for file in tmp_path.glob("a.*")]
    readings.append([reader.from_mapping(each, "") for each in frame.to_dict("records")])
    readings.append([reader.from_parts(each, each) for each in frame[COLUMNS].to_numpy().tolist()])
    assert [[doc.texts for doc in docs] for docs in readings] == [[("2024-01-05", "5", "true"), ("", "", "false")]] * 6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": [*COLUMNS, "Label"]}, "would read its own label"),
        ({"max_length": 15}, "3 columns with their names need at least 16 tokens, and a window has 15"),
        ({"kind": "mlm"}, "the kind mlm reads at most 2 columns"),
        ({"kind": "tagging"}, "the kind tagging reads"),
    ],
)
def test_what_cannot_work_is_refused(lockstep, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        lockstep.job(task_file(tmp_path, **keys))


def test_masked_lm_takes_no_pair(lockstep, tmp_path):
    for keys in ({"train": corpus.write_task(tmp_path, "t", {}, ROWS)["train"], "text": COLUMNS[:2]}, {"joins": "t"}):
        pair = corpus.write_task(tmp_path, "t", {"kind": "classification", "text": COLUMNS[:2]}, ROWS)
        job = lockstep.job(corpus.task_override(tmp_path, {"t": pair, "m": {"kind": "mlm", **keys}}))
        with pytest.raises(InputError, match=r"only the first of the columns .* Set tasks.m.text to one"):
            check_data(job.splits)


def data_of(home, rows, test=None, text=COLUMNS, **keys):
    task = {"kind": "classification", "train": rows, "test": test, "text": text}
    encoder = () if "init_from" in keys else (home / "bert",)
    return MultiTaskDataModule({"t": task}, *encoder, cache_dir=home / "cache", **keys)


@pytest.mark.addon("update")
def test_an_update_needs_the_earlier_order(home, tmp_path):
    MultiTaskModule(data_of(home, ROWS("t", "train"))).save(tmp_path / "model")
    new, update = [row | {"label": "maybe"} for row in ROWS("t", "val")], {"init_from": tmp_path / "model"}
    data = data_of(home, new, keep_tasks=True, **update)
    assert len(data.splits["train"]["t"]) == corpus.TRAIN_ROWS + len(new)
    with pytest.raises(InputError, match=r"tasks.t.text: .* order, which is \['cat', 'dog', 'see'\]"):
        data_of(home, new, text=COLUMNS[::-1], keep_tasks=True, **update).splits  # noqa: B018


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sizes", [(4, 30), (30, 4)])
def test_a_copy_stays_seen_where_other_columns_hold_categories(home, tmp_path, sizes):
    rng, product = random.Random(0), "the old cat is near the very new dog in paris"
    old, new = ([row(rng, i) | {"dog": product} for i in range(size)] for size in sizes)
    module = MultiTaskModule(first := data_of(home, old))
    trainer_of(tmp_path, max_steps=1, limit_val_batches=0).fit(module, datamodule=first)
    module.save(tmp_path / "model")
    later = data_of(home, new, [old[0] | {"see": 99}, old[0] | {"cat": body(rng)}], init_from=tmp_path / "model")
    assert first.tasks["t"].survey.categories != later.tasks["t"].survey.categories
    assert later.splits["test"]["t"].shared == {0}


def test_a_long_text_makes_rows_copies_and_a_shared_value_does_not(lockstep, tmp_path):
    rng = random.Random(0)
    bodies, notice = [body(rng) for _ in range(30)], "the old cat is near the very new dog in paris"
    train = [
        {"cat": text, "dog": notice, "see": age, "label": at % 2} for at, text in enumerate(bodies) for age in "12"
    ]
    train += [{"cat": "red", "dog": notice, "see": age, "label": age % 2} for age in range(30)]
    test = [train[0] | {"see": 9}, train[0] | {"cat": body(rng)}, train[-1], train[-1] | {"see": 99}]
    test.append(train[-1] | {"cat": train[-1]["see"], "see": "red"})
    keys = {"val": 0.3, "test": str(corpus.write_rows(tmp_path / "test.jsonl", test))}
    splits = lockstep.job(task_file(tmp_path, lambda *_: train, **keys)).data.splits
    sides = [{doc.texts[0] for doc in splits[split]["t"].docs} for split in ("train", "val")]
    assert sides[0] & sides[1] == {"red"} and 25 <= len(splits["val"]["t"]) <= 29
    assert not splits["val"]["t"].shared
    splits = lockstep.job(task_file(tmp_path, lambda *_: train, **keys | {"val": None})).data.splits
    assert splits["test"]["t"].shared == {0, 2}


@pytest.mark.addon("predict", "export", "serve", "evaluate")
def test_a_file_python_onnx_and_the_server_give_the_same_answers(lockstep, tmp_path):
    run = lockstep.train(task_file(tmp_path, max_length=24, truncate=False), "trainer.max_steps=4")
    rows, model = ROWS("t", "val"), package.load(run.dir)

    def assert_same(results):
        assert [each["prediction"] for each in results] == [each["prediction"] for each in wanted]
        assert [each["score"] for each in results] == pytest.approx([each["score"] for each in wanted], abs=1e-6)

    wanted = model.predict("t", rows)
    assert_same(model.predict("t", pd.DataFrame(rows)))
    assert_same(model.predict("t", [[each[name] for name in COLUMNS] for each in rows]))
    with pytest.raises(InputError, match=r"takes the columns \['cat', 'dog', 'see'\]"):
        model.predict("t", ["a text"])

    renamed = pd.DataFrame(rows).set_axis(["old", "new", "very", "label"], axis=1)
    renamed.to_csv(file := tmp_path / "renamed.csv")
    lockstep.run("export", "format=onnx", f"output={tmp_path / 'onnx'}", run_dir=run.dir)
    for folder in (run.dir, tmp_path / "onnx"):
        output = tmp_path / f"{folder.name}.json"
        lockstep.run("predict", f"input={file}", "tasks.t.text=[old,new,very]", f"output={output}", run_dir=folder)
        assert_same(json.loads(output.read_text()))
    with serving(lockstep, run) as port:
        assert_same([each["t"] for each in ask(port, {"inputs": rows})[1]])

    changed = task_file(tmp_path, max_length=24, truncate=False, text=[*COLUMNS, "cat"])
    refused = lockstep.train(changed, "trainer.max_steps=4", run_dir=run.dir, ok=False)
    assert "tasks.t.text" in refused.output and "Traceback" not in refused.output
    refused = lockstep.run("evaluate", "tasks.t.text=[dog,cat,see]", run_dir=run.dir, ok=False)
    assert "Give them in the order of ['cat', 'dog', 'see']" in refused.output
    refused = lockstep.run("export", f"output={tmp_path / 'plain'}", run_dir=run.dir, ok=False)
    assert "t reads 3 columns" in refused.output and not (tmp_path / "plain").exists()
