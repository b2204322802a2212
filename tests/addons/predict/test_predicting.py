"""`predict_all`, `top_k`, `keep`, entities, tables as input, and the formats of the output."""

import csv
import datetime
import io
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

import lockstep as package
from lockstep.addons.predict import writers
from lockstep.addons.predict.file_input import FileInput
from lockstep.errors import InputError
from tests.support import corpus
from tests.support.results import approximately

ONE_TEXT = ["cloze", "colour", "colours", "flow", "places"]
TWO_TEXTS = ["amount", "pair", "where"]
SHORT = ["a red cat", "see new oslo?", "the [MASK] dog", ""]
LONG = "the old cat walks near new paris " * 12
TEXTS = [*SHORT, LONG, *(row["text"] for row in corpus.rows("colour", "val"))]


@pytest.fixture(scope="module")
def model(trained):
    return package.load(trained.dir)


@pytest.mark.addon("multilabel", "qa")
def test_predict_all_equals_predict_task_by_task_from_many_threads(model):
    pairs = [(row["question"], row["context"]) for row in corpus.rows("where", "val")]
    words = [row["text"] for row in corpus.rows("places", "val") if len(row["text"]) > 2]
    expected = []
    for inputs, names in [(TEXTS, ONE_TEXT), (pairs, TWO_TEXTS), (words, ["places"])]:
        columns = [model.predict(name, inputs) for name in names]
        expected += [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    inputs = [*TEXTS, *pairs, *words]
    with ThreadPoolExecutor(8) as pool:
        for results in pool.map(lambda size: model.predict_all(inputs, batch_size=size), [1, 3, 7, 32] * 2):
            assert results == approximately(expected)


@pytest.mark.addon("multilabel")
def test_tasks_that_read_the_same_tokens_share_one_pass(model):
    seen = []
    with model.network.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0].ids))):
        model.predict("colour", SHORT[:2])
        (alone,) = seen
        seen.clear()
        assert list(model.predict_all(SHORT[:2])[0]) == ONE_TEXT and seen == [alone]
        seen.clear()
        model.predict_all([LONG], ["colour", "colours", "places"])
        assert len(seen) == 2 and min(seen) > 48  # the two that pool their windows, and the one that tags words


@pytest.mark.addon("multilabel")
def test_top_k_lists_the_likeliest_labels_and_a_long_input_is_not_cut(model):
    short, long = model.predict("colour", ["a red cat", LONG], top_k=9)
    assert list(short["scores"].values()) == sorted(short["scores"].values(), reverse=True)
    assert sum(short["scores"].values()) == pytest.approx(1) and sorted(short["scores"]) == sorted(corpus.COLOURS)
    assert model.predict("colour", ["a red cat"], top_k=1)[0]["scores"] == approximately(
        {short["prediction"]: short["score"]}
    )
    assert "truncated" not in short and "truncated" not in long
    (every,) = model.predict_all([LONG], top_k=2)
    assert [name for name in every if len(every[name].get("scores", ())) == 2] == ["colour", "colours", "flow"]
    assert not any("truncated" in result for result in every.values())


@pytest.mark.addon("raw_text")
def test_entities_leave_out_punctuation_and_prediction_keeps_a_tag_per_word(model, monkeypatch):
    task, tokenizer = model.network.tasks["places"], model.network.encoder.pretrained.tokenizer.pretrained
    tag_of = dict(
        zip(tokenizer.convert_tokens_to_ids(["new", "oslo", "red"]), ["B-LOC", "I-LOC", "B-COL"], strict=True)
    )

    def by_word(_, batch):
        tags = [task.labels.ids[tag_of.get(token, "O")] for token in batch.ids[batch.picks]]
        return 20.0 * torch.eye(task.outputs)[tags]

    monkeypatch.setattr(model.network.head("places"), "forward", by_word)
    for before in ("", "😀 the cat\n" * 20):
        text = f'{before}see  (New Oslo). "red",near'
        (result,) = model.predict("places", [text])
        assert len(result["prediction"]) == len(text.split())
        assert result["prediction"] == model.predict("places", [text.split()])[0]["prediction"]
        found = [(each["start"] - len(before), each["text"], each["label"]) for each in result["entities"]]
        assert found == [(6, "New Oslo", "LOC"), (18, "red", "COL")]
        assert all(text[each["start"] : each["end"]] == each["text"] for each in result["entities"])
    (entity,) = model.predict("places", [["see", "new", "oslo"]])[0]["entities"]
    assert entity == approximately({"start": 4, "end": 12, "text": "new oslo", "label": "LOC", "score": 1.0})


@pytest.mark.addon("multilabel", "qa")
def test_tables_are_read_by_their_columns(model):
    rows = [{"id": 7, "Text": "a red cat", "b": "blue", "a": "dog"}, {"id": 8, "Text": None, "b": "red", "a": "cat"}]
    colours, pairs = (
        model.predict("colour", ["a red cat", ""]),
        model.predict("pair", [("dog", "blue"), ("cat", "red")]),
    )
    for table in (rows, pd.DataFrame(rows), datasets.Dataset.from_list(rows)):
        assert model.predict("colour", table) == colours and model.predict("pair", table) == pairs
        first, second = model.predict_all(table, keep=["id"])
        assert set(first) == {"id", *corpus.TASKS} - {"where"} and (first["id"], second["id"]) == (7, 8)
        assert second["pair"] == approximately(pairs[1])
    assert model.predict("colour", pd.Series(["a red cat", ""])) == colours
    assert len(model.predict("places", pd.DataFrame({"tokens": [["a", "b c"]]}))[0]["prediction"]) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict("colour", pd.DataFrame({"body": ["a"]})), "Input 1: .*`text`.*body"),
        (lambda model: model.predict("colour", {"text": ["a"]}), "inputs is a dict"),
        (lambda model: model.predict("colour", ["a", "\ud800"]), "Input 2 is not valid Unicode"),
        (lambda model: model.predict("colour", ["a"], keep=["id"]), "keep copies columns"),
        (lambda model: model.predict("colour", [{"text": "a", "score": 1}], keep=["score"]), "'score' of its own"),
        (lambda model: model.predict("amount", [("a", "b")], top_k=2), "There is none for amount"),
        (lambda model: model.predict("colour", ["a"], top_k=0), "top_k is 0"),
        (lambda model: model.predict_all([["a b", "c", "d"]]), "Input 1 fits no task"),
        (lambda model: model.predict_all(["a"], ["colour", "pair"]), "'pair' takes a pair"),
        (lambda model: model.predict_all(["a"], ["color"]), "Did you mean 'colour'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


@pytest.mark.addon("raw_text")
def test_the_bar_is_drawn_only_on_a_terminal(model, monkeypatch):
    for terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda terminal=terminal: terminal
        monkeypatch.setattr(sys, "stderr", stream)
        model.predict_all(SHORT, progress=True)
        assert "4/4" in stream.getvalue() if terminal else not stream.getvalue()


@pytest.mark.addon("raw_text")
def test_with_no_name_three_ranks_answer_with_every_task_that_fits(lockstep, trained, model, tmp_path):
    rows = [{"id": number or None, "text": text, "a": "old", "b": text} for number, text in enumerate(TEXTS)]
    file, output = corpus.write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    words = [f"input={file}", f"output={output}", "keep=[id]", "top_k=2", "trainer.devices=3", "data.num_workers=1"]
    assert "leaving out where" in lockstep.run("predict", *words, run_dir=trained.dir).output
    expected = [
        {"line": line, "id": row["id"], "tasks": tasks}
        for line, (row, tasks) in enumerate(zip(rows, model.predict_all(rows, top_k=2), strict=True), 1)
    ]
    assert list(map(json.loads, output.read_text().splitlines())) == approximately(expected)
    typed = json.loads(lockstep.run("predict", "text=a red cat", run_dir=trained.dir).output)
    assert typed == approximately({"tasks": model.predict_all(["a red cat"])[0]})


@pytest.mark.addon("confidence")
def test_csv_has_kept_columns_and_runs_no_formula(lockstep, trained, model, tmp_path):
    texts = ["=1+1", '@red, "blue"\ncat', "-5", LONG]
    pd.DataFrame({"id": ["007", "+x", "", "9"], "text": texts}).to_csv(tmp_path / "in.csv", index=False)
    words = ["name=colour", "input=in.csv", "output=out.csv", "keep=[id,text]", "top_k=2"]
    lockstep.run("predict", *words, run_dir=trained.dir, cwd=tmp_path)
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["line", "id", "text", "prediction", "score", "confidence", "scores", "truncated", "empty"]
    cells = [["2", "007", "'=1+1"], ["3", "'+x", f"'{texts[1]}"], ["5", "", "-5"], ["6", "9", LONG]]
    assert [row[:3] for row in rows] == cells
    assert [[row[3], float(row[4]), float(row[5]), json.loads(row[6]), row[7]] for row in rows] == approximately(
        [
            [each["prediction"], each["score"], each["confidence"], each["scores"], str("truncated" in each)]
            for each in model.predict("colour", texts, top_k=2)
        ]
    )


@pytest.mark.addon("formats", "raw_text")
def test_parquet_types_hold_every_row_and_not_only_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.addons.tables.writing.ROWS_AT_ONCE", 1)
    entity, day = {"start": 0, "end": 2, "text": "=a", "label": "X", "score": 0.5}, datetime.date(2020, 1, 2)
    results = [
        ({"id": 1, "day": None}, {"a": {"prediction": [], "entities": [], "scores": {"x": 0.5}}}),
        ({"id": "b", "day": day}, {"a": {"prediction": ["X"], "entities": [entity], "scores": {"y": 1.0}}}),
        ({"id": None, "day": None}, {"b": {"prediction": 1.5, "truncated": True}}),
    ]
    writers.write_results(results, tmp_path / "out.parquet", several_tasks=True)
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "id": ["1", "b", None],
        "day": [None, day, None],
        "a.prediction": [[], ["X"], None],
        "a.entities": [[], [entity], None],
        "a.scores": [[("x", 0.5)], [("y", 1.0)], None],
        "a.truncated": [False, False, None],
        "a.empty": [False, False, None],
        "b.prediction": [None, None, 1.5],
        "b.truncated": [None, None, True],
        "b.empty": [None, None, False],
    }


@pytest.mark.parametrize("name", ["out.xlsx", "out.csv.gz", "out.conll"])
def test_an_output_that_would_belie_its_name_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot be written"):
        writers.write_results([], tmp_path / name, several_tasks=False)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_json_output_is_one_list_that_is_written_row_by_row(tmp_path, rows):
    def results():
        for line in range(rows):
            yield {"line": line, "kept": math.nan, "text": "NaN" * 9000}, {"a": {"prediction": "red"}}
            assert (tmp_path / ".out.json.partial").stat().st_size > 27_000 * line

    writers.write_results(results(), tmp_path / "out.json", several_tasks=False)
    assert json.loads((tmp_path / "out.json").read_text()) == [
        {"prediction": "red", "line": line, "kept": None, "text": "NaN" * 9000} for line in range(rows)
    ]


@pytest.mark.addon("multilabel")
def test_group_joins_a_word_per_row_and_keep_reads_each_kind_of_file(lockstep, trained, model, tmp_path):
    (tmp_path / "words.csv").write_text("page,word\n4,see\n4,new\n4,oslo\n9,red\n")
    words = ["name=places", "input=words.csv", "tasks.places.group=page", "keep=page"]
    output = lockstep.run("predict", *words, run_dir=trained.dir, cwd=tmp_path).output
    first, second = model.predict("places", [["see", "new", "oslo"], ["red"]])
    expected = [first | {"line": 2, "page": "4"}, second | {"line": 5, "page": "9"}]
    assert list(map(json.loads, output.splitlines())) == approximately(expected)

    (tmp_path / "in.txt").write_text("red, old cat\n\na dog\n")
    lines = list(FileInput(model.network.tasks, "in.txt", tmp_path, {}, ["text"]))
    assert [(line.number, line.kept["text"]) for line in lines] == [(1, "red, old cat"), (2, ""), (3, "a dog")]
    assert sorted(lines[0].query) == ONE_TEXT
    with pytest.raises(InputError, match="no column 'pages' for `keep`"):
        FileInput(model.network.tasks, "words.csv", tmp_path, {}, ["pages"])


@pytest.mark.addon("multilabel", "raw_text")
def test_predicting_imports_nothing_that_only_training_and_scoring_need(trained):
    code = f"""
import pkgutil, sys, lockstep
from lockstep.commands.cli import main
from lockstep.tasks import KINDS
try:
    main(["predict", "run_dir={trained.dir}", "text=the red cat"])
except SystemExit:
    lockstep.load("{trained.dir}").predict_all(["the red cat"])
kinds = [pkgutil.resolve_name(path) for path in KINDS.values()]
print([name for name in ("lightning", "torchmetrics", "matplotlib", "scipy.stats") if name in sys.modules])
"""
    source = Path(package.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True, check=True)
    result, loaded = done.stdout.splitlines()
    assert sorted(json.loads(result)["tasks"]) == ONE_TEXT
    assert loaded == "[]"


@pytest.mark.addon("multilabel", "raw_text")
def test_min_score_leaves_out_entities_and_labels_and_nothing_else(lockstep, trained, model):
    texts = [*TEXTS, *(row["text"] for row in corpus.rows("colours", "val"))]
    whole = model.predict_all(texts)
    of_labels = sorted(score for each in whole for score in each["colours"]["score"] or ())
    of_entities = sorted(entity["score"] for each in whole for entity in each["places"]["entities"])
    for least in (of_labels[len(of_labels) // 2], of_entities[len(of_entities) // 2]):
        for before, after in zip(whole, model.predict_all(texts, min_score=least), strict=True):
            entities = [each for each in before["places"]["entities"] if each["score"] >= least]
            assert after["places"] == before["places"] | {"entities": entities} and after["colour"] == before["colour"]
            labels = zip(before["colours"]["prediction"] or (), before["colours"]["score"] or (), strict=True)
            kept = zip(after["colours"]["prediction"] or (), after["colours"]["score"] or (), strict=True)
            assert list(kept) == [(label, score) for label, score in labels if score >= least]
    printed = lockstep.run("predict", f"text={LONG}", "name=places", "min_score=1", run_dir=trained.dir).output
    assert json.loads(printed)["entities"] == [] != model.predict("places", [LONG])[0]["entities"]
    for name, least, message in [("colour", 0.5, "none for colour"), ("places", 80, "a number from 0 to 1")]:
        with pytest.raises(InputError, match=message):
            model.predict(name, texts, min_score=least)


@pytest.mark.addon("multilabel", "raw_text")
def test_a_new_interpreter_prints_the_answer_and_nothing_at_its_exit(lockstep, trained):
    source = Path(package.__file__).parents[1]  # without the tests' `sitecustomize`, which changes the exit
    printed = lockstep.run("predict", "text=a red cat", run_dir=trained.dir, launcher=["-m"], PYTHONPATH=source).output
    assert sorted(json.loads(printed)["tasks"]) == ONE_TEXT
