"""What needs an add-on is refused without it, and never misread. An add-on's parser counts for the cache."""

import io
import json
import zipfile

import pytest

from lockstep import registry
from lockstep.errors import InputError
from lockstep.readers.labels import LabelReader
from lockstep.readers.sources import locate
from lockstep.tasks.spec import TaskSpec
from tests.readers.reading import CLASSES, CSV, TAGGING, TEXTS, jsonl, read_values, values_in

UNEXTENDED = next(each for each in reversed(LabelReader.__mro__) if each.__name__ == "LabelReader")
PLAIN = UNEXTENDED(TaskSpec(kind="classification", train="unused"))


@pytest.fixture
def no_addons(monkeypatch):
    monkeypatch.setattr(registry, "addons", dict)


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", CSV)
    return buffer.getvalue()


SQUAD = {"data": [{"title": "Rome", "paragraphs": [{"context": "Rome", "qas": []}]}]}
REFUSED = {
    "a.parquet": ("PAR1", TEXTS, "the format parquet, whose add-on is missing"),
    "a.xlsx": ("PK", TEXTS, "the format excel, whose add-on is missing"),
    "a.zip": (zipped(), TEXTS, "Unpack it"),
    "fast.txt": ("__label__a one\n", TEXTS, "the format fasttext"),
    "universal.conll": ("1\tRome\t_\tPROPN" + "\t_" * 6 + "\n", TAGGING, "the format conllu"),
    "prodigy.jsonl": (jsonl({"text": "a", "label": "x", "answer": "reject"}), CLASSES, "line 1: .*Prodigy"),
    "studio.json": (json.dumps([{"data": {"text": "a"}, "annotations": []}]), TEXTS, "set `text`"),
    "squad.json": (json.dumps(SQUAD), TEXTS, "set `text`"),
    "vector.csv": ('text,label\na,"[0, 1, 0]"\n', PLAIN, "line 2: .*expected one value"),
    "mapping.csv": ("text,label\na,{'x': 1}\n", PLAIN, "line 2: .*expected one value"),
    "list.jsonl": (jsonl({"text": "a", "label": ["x", "y"]}), PLAIN, "line 1: .*expected one value"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_needs_an_addon_is_refused(no_addons, tmp_path, name):
    content, reader, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        values_in(tmp_path / name, content, reader)


def test_a_folder_per_class_is_refused(no_addons, tmp_path):
    (tmp_path / "pos").mkdir()
    (tmp_path / "pos" / "1.txt").write_text("a\nb")
    with pytest.raises(InputError, match="the format folder"):
        read_values(locate(".", tmp_path), TEXTS)


def test_plain_labels_need_no_addon(no_addons, tmp_path):
    labels = {"[red]": "[red]", "(0, 1]": "(0, 1]", " a ": "a", 1.0: "1", None: None}
    content = jsonl(*({"text": "t", "label": cell} for cell in [*labels, ["x"]]))
    assert [label for _, label in values_in(tmp_path / "a.jsonl", content, PLAIN)] == [*labels.values(), "x"]
