"""An input's rows are copied whole, from any format, and can be labelled and trained on."""

import json

import pandas as pd
import pytest

from lockstep.addons.predict.file_input import FileInput
from lockstep.addons.predict.writers import write_output
from lockstep.readers.columns import ALL_COLUMNS
from tests.addons.predict.test_every_row import write_workbook

ROWS = [{"id": "007", "text": "a red cat", "note": "x"}, {"id": "8", "text": "blue, old dogs", "note": "y"}]
TEXTS = [{"text": row["text"]} for row in ROWS]
NUMBERED = [{"column_0": row["id"], "text": row["text"], "column_2": row["note"]} for row in ROWS]
RAGGED = [{"text": "a cat", "n": 1.5}, {"more": {"a": [1]}, "text": "a dog"}]
TASKS = [
    {"id": 5, "data": {"text": "a cat", "label": "mine"}, "annotations": []},
    {"id": 6, "data": {"text": "a dog", "id": "T-1"}, "annotations": []},
]
WORDS = [{"text": ["red", "cats"], "column_1": ["A", "N"]}, {"text": ["dogs", "sit"], "column_1": ["N", "V"]}]


def saved(text):
    return lambda frame, path: path.write_text(text)


FILES = {
    "in.csv": (lambda frame, path: frame.to_csv(path, index=False), {}, ROWS),
    "bare.csv": (lambda frame, path: frame.to_csv(path, index=False, header=False), {"text": 1}, NUMBERED),
    "twice.csv": (saved(",text,a,a\n0,cat,1,2\n"), {}, [{"column_0": "0", "text": "cat", "a": "1", "column_3": "2"}]),
    "lists.json": (lambda frame, path: frame.to_json(path, orient="values"), {"text": 1}, NUMBERED),
    "in.parquet": (lambda frame, path: frame.to_parquet(path), {}, ROWS),
    "in.xlsx": (write_workbook, {}, ROWS),
    "in.txt": (saved("a red cat\n\nblue, old dogs\n"), {}, [TEXTS[0], {}, TEXTS[1]]),
    "in.jsonl": (saved("\n".join(map(json.dumps, RAGGED))), {}, RAGGED),
    "studio.json": (
        saved(json.dumps(TASKS)),
        {},
        [{"id": 5} | TASKS[0]["data"], {"label_studio_id": 6} | TASKS[1]["data"]],
    ),
    "in.conll": (saved("red A\ncats N\n\ndogs N\nsit V\n"), {"kind": "tagging"}, WORDS),
    "words.csv": (
        saved("sid,word\n1,red\n1,cats\n2,dogs\n"),
        {"kind": "tagging"},
        [{"sid": ["1", "1"], "word": ["red", "cats"]}, {"sid": ["2"], "word": ["dogs"]}],
    ),
}


@pytest.fixture
def task_with(feed_of):
    def task(kind="classification", **keys):
        labels = [["B-X", "O"], ["O", "O"]] if kind == "tagging" else ["a", "b"]
        task = feed_of(kind, [{"text": f"cat {at}", "label": label} for at, label in enumerate(labels)]).task
        task.spec = task.spec.model_copy(update=keys)
        return task

    return task


@pytest.mark.addon("formats")
@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_all_its_cells(task_with, tmp_path, name):
    write, keys, expected = FILES[name]
    write(pd.DataFrame(ROWS), tmp_path / name)
    found = [line.kept for line in FileInput({"t": task_with(**keys)}, name, tmp_path, {}, [ALL_COLUMNS])]
    assert found == expected
    assert list(found[0]) == list(expected[0])  # so that a column's number also holds in the output


def test_a_result_never_replaces_a_column(task_with, tmp_path):
    (tmp_path / "in.csv").write_text("text,score\ncat,5\n")
    tasks = {"t": task_with()}
    (line,) = FileInput(tasks, "in.csv", tmp_path, {}, [ALL_COLUMNS])
    write_output([(line, {})], tmp_path / "out.csv", tasks)
    assert (tmp_path / "out.csv").read_text() == "text,score\ncat,5\n"
    write_output([(line, {"t": {"prediction": "a", "score": 0.5}})], tmp_path / "out.jsonl", tasks)
    expected = {"prediction": "a", "score": 0.5, "text": "cat", "input_score": "5"}
    assert json.loads((tmp_path / "out.jsonl").read_text()) == expected
