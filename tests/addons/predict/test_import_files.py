"""Suggestions go to an annotation tool, and only what a person has confirmed there comes back as a label."""

import copy
import json
from dataclasses import replace

import pytest

import lockstep as package
from lockstep.addons.predict.file_input import FileInput
from lockstep.addons.predict.writers import check_format, write_output
from lockstep.errors import InputError
from lockstep.readers.columns import ALL_COLUMNS
from lockstep.readers.sources import locate
from tests.addons.predict.tools import Doccano, LabelStudio, as_in_a_browser
from tests.readers.reading import jsonl
from tests.support.commands import ROOT

pytestmark = pytest.mark.addon(
    "formats", "multilabel", "spans", "relations", "qa", "search", "few_examples", "confidence", "migrations"
)

MODEL = ROOT / "tests" / "stored" / "project" / "release_3" / "all_kinds" / "finished"
TEXTS = [f"😀😀 {animal} reds near paris" for animal in ("cat", "dog", "owl", "ant", "bee")]
# Each of these columns would be taken for the label or the text, or would break the import.
AWKWARD = [{"label": "old", "tags": "a b", "data": "x", "filename": "f", "age": 3}, {"age": None}, {}, {}, {}]
REDS = {"start": 7, "end": 11, "text": "reds", "label": "COL"}
PARIS = {"start": 17, "end": 22, "text": "paris", "label": "LOC"}
RESULTS = {
    "colour": {"prediction": "red", "score": 0.5},
    "pair": {"prediction": None, "score": 0.5, "abstained": True},
    "colours": {"prediction": ["blue", "red"], "score": [0.9, 0.8]},
    "places": {"prediction": ["O"] * 4 + ["B-LOC"], "score": [0.9] * 5, "entities": [PARIS]},
    "things": {"prediction": [REDS, PARIS], "score": [0.9, 0.8], "entities": [REDS, PARIS]},
    "links": {"prediction": [], "score": [0.7], "relations": [{"head": REDS, "tail": PARIS, "label": "at"}]},
}
CONFIRMED = {
    "colour": ["red"],
    "colours": ["blue", "red"],
    "places": [("paris", "LOC")],
    "things": [("reds", "COL"), ("paris", "LOC")],
    "links": [("reds", "at", "paris")],
}
CORRECTED = {"colour": ["green"], "colours": ["green"], "places": [], "things": [], "links": []}


@pytest.fixture(scope="module")
def tasks():
    return package.load(MODEL).network.tasks


@pytest.fixture
def written(tasks, tmp_path):
    def write(names, tool, output=None, rows=None, with_results=True):
        rows = rows or [{"id": 7 + at, "text": text} | AWKWARD[at] for at, text in enumerate(TEXTS)]
        (tmp_path / "in.jsonl").write_text(jsonl(*rows))
        chosen, path = {name: tasks[name] for name in names}, tmp_path / (output or ENDINGS[tool])
        results = {name: RESULTS[name] for name in names if with_results}
        lines = FileInput(chosen, "in.jsonl", tmp_path, {}, [ALL_COLUMNS])
        write_output(((line, results) for line in lines), path, chosen, tool, len(names) > 1)
        return path

    return write


ENDINGS = {"doccano": "out.jsonl", "label_studio": "out.json"}


def learnt(task, path, **keys):
    """For each row that training would learn from, its text's number and its annotation."""
    survey = replace(task.survey, separator="#")  # as training finds it in doccano's CSV
    reader, found = task.reader(task.spec.model_copy(update=keys)).given(survey), {}
    for doc in (doc for doc in reader.read(locate(path.name, path.parent)) if doc.meta.labelled):
        quote = {span: doc.text[span.start : span.end] for span in doc.spans or ()}
        if doc.links is not None:
            marks = [(quote[link.head], link.label, quote[link.tail]) for link in doc.links]
        else:
            marks = doc.labels or [(text, span.label) for span, text in quote.items()]
        found[TEXTS.index(doc.text)] = marks
    return found


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (["colour"], ["label"]),
        (["colours"], ["label"]),
        (["places"], ["label"]),
        (["links"], ["entities", "relations"]),
        (["links", "things"], ["entities", "relations"]),
        (["colour", "things"], ["cats", "entities"]),
    ],
)
def test_doccano_gives_back_only_approved_rows(tasks, written, tmp_path, names, columns):
    path = written(names, "doccano")
    doccano = Doccano(path, columns)
    for span in doccano.labels[0].get("entities", doccano.labels[0].get("label") if names == ["places"] else []):
        start, end, label = list(span.values())[1:] if isinstance(span, dict) else span
        assert (as_in_a_browser(TEXTS[0], start, end), label) in CONFIRMED["things"]
    doccano.approve(0)
    doccano.approve(1, **{column: CORRECTED[names[0]] if column == columns[0] else [] for column in columns})
    for ending in [".jsonl", ".csv"] if names in (["colour"], ["colours"]) else [".jsonl"]:
        everything = doccano.export(tmp_path / f"all{ending}", only_approved=False)
        approved = doccano.export(tmp_path / f"round.approved{ending}", only_approved=True)
        for name in names:
            assert learnt(tasks[name], approved) == {0: CONFIRMED[name], 1: CORRECTED[name]}
            assert ending == ".csv" or learnt(tasks[name], approved, label="mine") == learnt(tasks[name], approved)
            with pytest.raises(InputError, match="Export only approved documents"):
                learnt(tasks[name], everything)
    assert json.loads((tmp_path / "round.approved.jsonl").read_text().splitlines()[1])["id"] == 8
    renamed = path.rename(tmp_path / "out.approved.jsonl")
    for name in names:
        with pytest.raises(InputError, match="suggestions for doccano, and no labels"):
            learnt(tasks[name], renamed)


@pytest.mark.parametrize(
    "names", [["colour"], ["colours"], ["places"], ["links"], ["colour", "links", "things"], ["colour", "colours"]]
)
def test_label_studio_gives_back_only_submitted_rows(tasks, written, tmp_path, names):
    path = written(names, "label_studio")
    assert [task["id"] for task in json.loads(path.read_text())] == [7, 8, 9, 10, 11]
    studio = LabelStudio(path)
    for value in (result["value"] for result in studio.suggested(0) if result["type"] == "labels"):
        assert TEXTS[0][value["start"] : value["end"]] == value["text"]
    choices = [result for result in studio.suggested(1) if result["type"] == "choices"]
    studio.submit(0, studio.suggested(0))
    studio.submit(1, [result | {"value": {"choices": ["green"]}} for result in choices])
    studio.submit(2, studio.suggested(2), skip=True)
    studio.tasks[3]["drafts"] = [{"result": studio.suggested(3)}]
    full = studio.export(tmp_path / "full.json")
    flat = [studio.export(tmp_path / name, minimal=True) for name in ("min.json", "min.csv")]
    for name in names:
        keys = {"label": name} if len(names) > 1 else {}
        expected = {0: CONFIRMED[name], 1: CORRECTED[name]}
        assert learnt(tasks[name], path) == {}
        assert learnt(tasks[name], full, **keys if "colours" in names else {}) == expected
        for export in flat if name != "links" else ():
            assert learnt(tasks[name], export, **keys) == expected


@pytest.mark.parametrize(("name", "columns"), [("things", ["label"]), ("links", ["entities", "relations"])])
def test_doccanos_offsets_come_back_where_no_space_shows_the_unit(tasks, written, tmp_path, name, columns):
    text = "😀" + "一二三四五六七八九十" * 3
    doccano = Doccano(written([name], "doccano", rows=[{"text": text}]), columns)
    doccano.approve(0)
    path, reader = (
        doccano.export(tmp_path / "a.approved.jsonl", only_approved=True),
        tasks[name].reader(tasks[name].spec),
    )
    (doc,) = reader.read(locate(path.name, tmp_path))
    assert [(span.start, span.end) for span in doc.spans] == [(7, 11), (17, 22)]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_plain_output_is_never_taken_for_labels(tasks, written, output):
    for name in CONFIRMED:
        rows = [{"text": text, "spans": [REDS, PARIS]} if name == "links" else {"text": text} for text in TEXTS]
        path = written([name], None, output, rows)
        with pytest.raises(InputError, match="set `label`" if "colour" in name else "a model's suggestions"):
            learnt(tasks[name], path)
    assert learnt(tasks["colour"], written(["colour"], None, output), label="prediction")[0] == ["red"]


@pytest.mark.parametrize("header", [None, True, False])
def test_a_column_given_by_number_is_never_the_prediction(tasks, written, header):
    path, task = written(["colour"], None, "out.csv", [{"text": text} for text in TEXTS]), tasks["colour"]
    reader = task.reader(task.spec.model_copy(update={"text": 0, "label": 1, "header": header}))
    with pytest.raises(InputError, match="column 1 is `prediction`, so it holds a model's suggestions"):
        list(reader.read(reader.locate(path.name, path.parent)))


def test_the_cache_approves_no_copy_under_another_name(prepare, tmp_path):
    rows = [{"text": text, "label": [text[3:6]], "suggested_by": "lockstep", "Comments": []} for text in TEXTS]
    for name in ("a.approved.jsonl", "a.jsonl"):
        (tmp_path / name).write_text(jsonl(*rows))
    assert len(prepare(kind="classification", train="a.approved.jsonl")["train"]["t"]) == len(TEXTS)
    with pytest.raises(InputError, match="Export only approved documents"):
        prepare(kind="classification", train="a.jsonl")


def test_rows_without_a_model_have_no_suggestions_and_need_no_approval(tasks, written, tmp_path):
    doccano = Doccano(written(["colour"], "doccano", with_results=False), ["label"])
    doccano.labels[1]["label"] = ["green"]
    assert learnt(tasks["colour"], doccano.export(tmp_path / "all.jsonl", only_approved=False)) == {1: ["green"]}
    records = json.loads(written(["colour"], "label_studio", with_results=False).read_text())
    assert records[2] == {"id": 9, "data": {"id": 9, "text": TEXTS[2]}}


def test_a_pair_is_shown_as_one_text_and_an_abstention_suggests_nothing(tasks, written, caplog):
    rows = [{"a": "red", "b": 5, "text": "mine"}, {"a": "", "b": " "}]
    cells = {"a": "red", "b": "5", "input_text": "mine", "text": "a: red\nb: 5"}
    assert json.loads(written(["pair"], "label_studio", rows=rows).read_text())[0] == {"data": cells}
    (line,) = written(["pair"], "doccano", rows=rows).read_text().splitlines()
    assert json.loads(line) == cells | {"label": [], "suggested_by": "lockstep"}
    assert "leaving out 1 rows with no text" in caplog.text
    renamed = copy.copy(tasks["pair"])
    renamed.spec = renamed.spec.model_copy(update={"text": ["a", "text"]})
    path = written(["pair"], "label_studio", rows=rows[:1])
    lines = FileInput({"pair": renamed}, "in.jsonl", path.parent, {}, [ALL_COLUMNS])
    write_output([(line, {}) for line in lines], path, {"pair": renamed}, "label_studio")
    assert LabelStudio(path).tasks[0]["data"] == rows[0]
    assert 'value="$a"' in path.with_suffix(".config.xml").read_text()


def test_what_a_tool_cannot_hold_is_refused(tasks, written, tmp_path):
    for tool, output, names, message in [
        ("label_studio", "out.jsonl", ["colour"], "Use .json"),
        ("doccano", "out.csv", ["colour"], "Use .jsonl"),
        ("label_studio", "out.json", ["where"], "where is qa"),
        ("doccano", "out.jsonl", ["amount"], "amount is regression"),
        ("doccano", "out.jsonl", ["colour", "colours"], "no doccano project holds"),
    ]:
        with pytest.raises(InputError, match=message):
            check_format(tool, tmp_path / output, {name: tasks[name] for name in names})
    with pytest.raises(InputError, match="read different texts"):
        written(["colour", "pair"], "label_studio", rows=[{"a": "x", "b": "y", "text": "z"}])


def test_the_command_keeps_the_ids_of_an_export_on_two_ranks(lockstep, tasks, tmp_path):
    export = [{"id": 40 + at, "data": {"text": text, "n": at}, "annotations": []} for at, text in enumerate(TEXTS)]
    (tmp_path / "export.json").write_text(json.dumps(export))
    words = [f"input={tmp_path / 'export.json'}", f"output={tmp_path / 'out.json'}", "format=label_studio"]
    words += ["name=colour", "tasks.colour.label=sentiment", "trainer.devices=2", "data.batch_size=2"]
    assert "out.config.xml" in lockstep.run("predict", *words, run_dir=MODEL).output
    records = json.loads((tmp_path / "out.json").read_text())
    assert [(each["id"], each["data"]["n"]) for each in records] == [(40 + at, at) for at in range(5)]
    studio = LabelStudio(tmp_path / "out.json")
    suggested = [(each["from_name"], *each["value"]["choices"]) for at in range(5) for each in studio.suggested(at)]
    assert suggested == [("sentiment", each["prediction"]) for each in package.load(MODEL).predict("colour", TEXTS)]
