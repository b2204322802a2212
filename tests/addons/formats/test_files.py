"""Parquet, Excel, CoNLL-U, fastText, zip archives and folders of documents."""

import io
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lockstep.errors import InputError
from lockstep.readers.cells import MAX_ROW_CHARS
from lockstep.readers.sources import ReadOptions, locate
from tests.readers.reading import CLASSES, CLEAN, CSV, TAGGING, TEXTS, WORDS, read_values, reader_of, values_in
from tests.support import feeds


@pytest.fixture
def values(tmp_path):
    return lambda name, content, reader=CLASSES, **options: values_in(tmp_path / name, content, reader, **options)


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def xlsx(*sheets):
    workbook = openpyxl.Workbook()
    for table in sheets:
        sheet = workbook.create_sheet()
        for row in table:
            sheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(content, names=("data/", "__MACOSX/._a.csv", "data/a.csv")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content * (not name.endswith("/")))
    return buffer.getvalue()


SAVED = {
    "table.parquet": parquet(label=[1.0, 0.0, None, None], text=["Café, good", "NA", None, "null"]),
    "book.xlsx": xlsx([["Notes"]], [["Title"], [], ["Text", "label"], ["Café, good", 1], ["NA", 0.0], [], ["null"]]),
    "a.zip": zipped(CSV.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_gives_the_same_rows(values, name):
    assert values(name, SAVED[name]) == CLEAN
    assert values(name, SAVED[name], TEXTS) == [(text,) for text, _ in CLEAN]


SENTENCES = [(["#go", "Rome"], ["O", "B-LOC"]), (["#", '"'], ["O", "O"])]
WORD_ROWS = [(s, word, tag) for s, sentence in enumerate(SENTENCES) for word, tag in zip(*sentence, strict=True)]
CONLLU = "".join(
    "# text = x\n1-2\tboth"
    + "\t_" * 8
    + f"\n1\t{a}\t_\t{x}\tA"
    + "\t_" * 5
    + f"\n2\t{b}\t_\t{y}\tB"
    + "\t_" * 5
    + "\n\n"
    for (a, b), (x, y) in SENTENCES
)
TAGGED = {
    "a.conllu": CONLLU,
    "universal.conll": CONLLU,
    "a.parquet": parquet(tokens=[words for words, _ in SENTENCES], tags=[tags for _, tags in SENTENCES]),
    "ids.xlsx": xlsx([["Sentence", "Word", "Tag"], *WORD_ROWS]),
    "ids.parquet": parquet(
        **dict(zip(("doc_id", "token", "tag"), map(list, zip(*WORD_ROWS, strict=True)), strict=True))
    ),
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_way_to_save_tags_gives_the_same_sentences(values, name):
    assert values(name, TAGGED[name], TAGGING) == SENTENCES
    assert values(name, TAGGED[name], WORDS) == [(words,) for words, _ in SENTENCES]


def test_a_column_of_conllu_can_be_chosen(values):
    assert values("a.conllu", CONLLU, reader_of("tagging", label="XPOS"))[0][1] == ["A", "B"]


@pytest.mark.addon("multilabel")
def test_fasttext_labels_may_stand_anywhere(values):
    multi = reader_of("multilabel")
    content = "__label__a __label__b one, two\nthree __label__a\nfour\n"
    assert values("a.train", content, multi) == [("one, two", ["a", "b"]), ("three", ["a"]), ("four", [])]
    assert values("a.txt", content, multi.for_prediction()) == [("one, two",), ("three",), ("four",)]


def test_fasttext_and_zipped(case):
    lines = (feeds.CASES / "fasttext" / "train.txt").read_text().splitlines()
    expected = [tuple(line.removeprefix("__label__").split(" ", 1))[::-1] for line in lines]
    assert feeds.values(case("fasttext")[0]) == expected
    train, val = case("zipped")
    assert (len(train), len(val), train.task.labels) == (48, 12, ["billing", "delivery", "quality"])


def test_a_folder_per_class(tmp_path):
    for name, content in {"pos/1.txt": "a\nb", "neg/deep/2.txt": "c", "stray.txt": "d", "README": "About"}.items():
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_text(content)
    assert read_values(locate("d", tmp_path), CLASSES) == [("c", "neg"), ("a\nb", "pos"), ("d", None)]
    assert read_values(locate("d/*/1.txt", tmp_path, ReadOptions("folder")), CLASSES) == [("a\nb", "pos")]
    assert read_values(locate("d", tmp_path, ReadOptions("text")), TEXTS) == [("c",), ("a",), ("b",), ("d",)]


FAULTS = {
    "cut.parquet": (SAVED["table.parquet"][:-9], CLASSES, "cannot be read as Parquet"),
    "cut.xlsx": (SAVED["book.xlsx"][:-40], CLASSES, "cannot be read as an .xlsx"),
    "sheets.xlsx": (xlsx(*[[["text", "label"], ["a", "x"]]] * 2), CLASSES, "any of the sheets"),
    "long.parquet": (parquet(text=["a", "x" * (MAX_ROW_CHARS + 1)]), TEXTS, "line 2: .*longer than the limit"),
    "cut.zip": (SAVED["a.zip"][:-12], CLASSES, "is not a whole"),
    "two.zip": (zipped(b"text,label", ["train.csv", "test.csv"]), CLASSES, "holds train.csv, test.csv.*Unpack it"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_gets_one_short_message(values, tmp_path, name):
    content, reader, message = FAULTS[name]
    with pytest.raises(InputError, match=message) as caught:
        values(name, content, reader)
    text = str(caught.value).replace(str(tmp_path), "")
    assert name in text and "\n" not in text and len(text) < 250


def test_a_row_that_has_only_its_split_by_is_no_row(prepare, tmp_path):
    """Other tasks on the file do not read that column, and they must number the rows alike."""
    (tmp_path / "a.parquet").write_bytes(parquet(text=[None, *"abcd"], label=[None, *"xyxy"], user=[*"vwxyz"]))
    task = prepare(kind="classification", train="a.parquet", val=0.5, split_by="user")["train"]["t"].task
    assert (task.survey.rows, task.survey.skipped) == (4, 0)
