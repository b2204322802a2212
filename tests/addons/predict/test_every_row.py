"""The output lines up with the input: an empty row keeps its place and gets no label, and a changed cell is counted."""

import csv
import json

import openpyxl
import pandas as pd
import pytest

import lockstep as package
from lockstep.addons.predict.answering import answer, encode
from lockstep.addons.predict.file_input import FileInput
from lockstep.addons.predict.writers import write_results
from lockstep.data.prepare import unlabelled_docs
from lockstep.readers.base import DocReader
from lockstep.readers.sources import ReadOptions, locate
from lockstep.tasks.spec import TaskSpec
from tests.support.commands import ROOT
from tests.support.results import approximately

CASES = ROOT / "tests" / "cases"
TEXTS = ["", "a red cat", None, "the blue dog", " ", "green old cats", " "]
EMPTY = {"prediction": None, "score": None, "empty": True}
NO_CLASS = EMPTY | {"confidence": None}


@pytest.fixture(scope="module")
def model(trained):
    return package.load(trained.dir)


def predicted(model, path, names, keep=()):
    lines = list(FileInput({name: model.network.tasks[name] for name in names}, str(path), path.parent, {}, keep))
    return lines, answer(model.network, encode(model.network.tasks, [line.query for line in lines]))


def write_workbook(frame, path):
    workbook = openpyxl.Workbook()
    for row in [["A title"], [], list(frame), *frame.to_numpy().tolist()]:
        workbook.active.append(row)
    workbook.active["A99"].number_format = "0.0"  # a format alone makes no row
    workbook.save(path)


WRITERS = {
    "one.csv": lambda frame, path: frame[["text"]].to_csv(path, index=False),
    "unquoted.csv": lambda frame, path: path.write_text("\ntext\n" + "".join(f"{t or ''}\n" for t in frame["text"])),
    "two.csv": lambda frame, path: path.write_text(frame.to_csv(index=False) + "\n"),  # that last line has no cells
    "two.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "in.txt": lambda frame, path: path.write_text("".join(f"{text or ''}\n" for text in frame["text"])),
    "in.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "in.json": lambda frame, path: frame.to_json(path, orient="records"),
    "texts.jsonl": lambda frame, path: path.write_text("".join(f"{json.dumps(text)}\n" for text in frame["text"])),
    "in.parquet": lambda frame, path: frame.to_parquet(path),
    "in.xlsx": write_workbook,
}


@pytest.mark.addon("confidence", "formats", "raw_text")
@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_a_result_for_each_row(model, tmp_path, name):
    WRITERS[name](pd.DataFrame({"note": [None] * len(TEXTS), "text": TEXTS}, dtype=object), tmp_path / name)
    names = ["colour", "places"]
    _, results = predicted(model, tmp_path / name, names)
    assert results == approximately(model.predict_all(TEXTS, names))
    assert [each["colour"] == NO_CLASS for each in results] == [True, False, True, False, True, False, True]
    for_training = unlabelled_docs(model.network.tasks["colour"], name, tmp_path)
    assert all(doc.text for doc in for_training)


@pytest.mark.parametrize("name", ["input.csv", "input.txt"])
def test_the_command_writes_five_rows_for_five_and_counts_the_empty(lockstep, trained, tmp_path, name):
    words = ["name=colour", f"input={CASES / 'blank_rows' / name}", f"output={tmp_path / 'out.csv'}"]
    words += ["trainer.devices=2", "data.batch_size=1"] if name == "input.txt" else []
    output = lockstep.run("predict", *words, run_dir=trained.dir).output
    table = pd.read_csv(tmp_path / "out.csv")
    assert table["line"].diff().dropna().tolist() == [1] * 4
    assert table["empty"].tolist() == table["prediction"].isna().tolist() == [False, True, False, True, False]
    assert output.count(f"no text in 2 of 5 rows, first on line {table['line'][1]}.") == 1


@pytest.mark.addon("formats")
def test_an_empty_file_in_a_class_folder_and_a_blank_fasttext_line_are_rows(tmp_path):
    (tmp_path / "mail" / "inbox").mkdir(parents=True)
    (tmp_path / "mail" / "inbox" / "1.txt").write_text("")
    (tmp_path / "mail" / "inbox" / "2.txt").write_text("red")
    (tmp_path / "in.txt").write_text("\n__label__a red\n")
    reader = DocReader(TaskSpec(kind="classification", train="mail")).for_prediction()
    for name in ("mail", "in.txt"):
        source = locate(name, tmp_path, ReadOptions(keep_blank_rows=True))
        assert [doc.texts for doc in reader.read(source)] == [("",), ("red",)]


@pytest.mark.addon("search")
def test_blank_rows_still_part_sentences_and_never_join_queries(model, tmp_path):
    from lockstep.addons.search.ranking import Ranking

    (tmp_path / "gaps.csv").write_text("word,note\nsee,\noslo,\n,\nred,\ncat,\n")
    (tmp_path / "ids.csv").write_text("word,sentence\nsee,1\noslo,1\n,\nred,2\ncat,2\n")
    for name in ("gaps.csv", "ids.csv"):
        lines, _ = predicted(model, tmp_path / name, ["places"])
        docs = [line.query["places"] for line in lines]
        assert [doc.text_at(doc.words) for doc in docs] == [["see", "oslo"], ["red", "cat"]]
    (tmp_path / "lists.csv").write_text("id,q,c\n1,red,a\n1,red,b\n,,\n,,\n2,blue,c\n")
    for group in (None, "id"):
        source = locate("lists.csv", tmp_path, ReadOptions(group=group, keep_blank_rows=True))
        reader = Ranking.reader(TaskSpec(kind="ranking", train="lists.csv", text=["q", "c"], group=group))
        empty = {doc.meta.line: reader.is_empty(doc) for doc in reader.for_prediction().read(source)}
        assert empty == {2: False, 4: True, 5: True, 6: False}


@pytest.mark.addon("confidence")
def test_a_blank_first_record_does_not_hide_that_a_task_lacks_its_columns(model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{}\n{"id": 2, "text": "red"}\n{"id": 3, "text": null}\n')
    lines, results = predicted(model, tmp_path / "in.jsonl", ["colour", "pair"], keep=["id"])
    assert [line.kept["id"] for line in lines] == [None, 2, 3]
    assert [each == {"colour": NO_CLASS} for each in results] == [True, False, True]


@pytest.mark.addon("confidence", "qa")
def test_from_python_no_kind_labels_an_empty_or_missing_text(model):
    blanks = ["", " \n\t", "\u00a0\u200b\ufeff", None, float("nan")]
    for inputs in (blanks, pd.Series([None, ""], dtype="string"), pd.DataFrame({"text": blanks})):
        results = model.predict_all(inputs)
        assert len(results) == len(inputs) and all(len(each) == 5 for each in results)
        assert all(own["empty"] and own["prediction"] is None for each in results for own in each.values())
    assert model.predict("colour", [""], top_k=2) == [NO_CLASS | {"scores": {}}]
    assert model.predict("places", [[], ["", " "]]) == [EMPTY | {"entities": []}] * 2
    halves = model.predict_all([("", None), ("where is?", ""), ("", "near oslo")], ["pair", "where"])
    assert [["empty" in own for own in each.values()] for each in halves] == [[True, True], *[[False, True]] * 2]


@pytest.mark.addon("raw_text")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_table_has_the_same_columns_if_its_first_row_is_empty(model, tmp_path, name):
    for texts in (["", "new oslo"], ["new oslo"]):
        write_results([({}, each) for each in model.predict_all(texts, ["places"])], tmp_path / name, False)
        table = pd.read_csv(tmp_path / name) if name == "out.csv" else pd.read_parquet(tmp_path / name)
        assert list(table) == ["prediction", "score", "entities", "truncated", "empty"]


def test_cells_that_get_an_apostrophe_are_counted_and_a_lone_sign_gets_none(tmp_path, caplog):
    with (CASES / "csv_ids" / "input.csv").open() as file:
        ids = [row["id"] for row in csv.DictReader(file)]
    labels = ["+", "-", "++", "--", "+/-", "-"]
    results = [({"id": id_}, {"t": {"prediction": label}}) for id_, label in zip(ids, labels, strict=True)]
    write_results(results, tmp_path / "out.csv", several_tasks=False)
    table = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert table["id"].tolist() == ["-5", "+44", "'+44 20 5550", "'-Kx7_q", "'@tovan", "'-1e-3"]
    assert table["prediction"].tolist() == labels
    write_results(results[:2], tmp_path / "plain.csv", several_tasks=False)
    write_results(results, tmp_path / "out.parquet", several_tasks=False)
    assert pd.read_parquet(tmp_path / "out.parquet")["id"].tolist() == ids
    (message,) = caplog.messages
    assert "4 of the cells as formulas (4 in `id`)" in message and ".jsonl or .parquet" in message
