"""Each format, as programs write it and as people save it."""

import csv
import gzip
import json
import tracemalloc

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lockstep.errors import InputError
from lockstep.readers import delimited, json_records
from lockstep.readers.cells import MAX_ROW_CHARS
from lockstep.readers.json_records import MAX_JSON_DEPTH
from lockstep.readers.sources import locate
from tests.readers.reading import (
    CLASSES,
    CLEAN,
    CSV,
    SCORES,
    TAGGING,
    TEXTS,
    WORDS,
    docs_in,
    jsonl,
    read_values,
    reader_of,
    values_in,
)

NUMBERED = reader_of("classification", text=0, label=1)


@pytest.fixture
def values(tmp_path):
    return lambda name, content, reader=CLASSES, **options: values_in(tmp_path / name, content, reader, **options)


RECORDS = [{"text": "Café, good", "label": 1}, {"label": 0.0, "text": "NA"}, {"text": "null"}]
SAVED = {
    "plain.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "title.csv": "My reviews\nExported,today\n\n" + CSV,
    "empty-rows.csv": '\ntext,label\n,\n"Café, good",1\n  \nNA,0\nnull,\n,\n',
    "header.csv": CSV.replace("text,label", " Text ,LABEL"),
    "spaces.csv": 'label, text\n1, "Café, good"\n0 , NA\n, null\n',
    "pandas.csv": ',text,label\n0,"Café, good",1.0\n1,NA,0.0\n2,null,\n',
    "joined.csv": CSV.replace("NA,", "text,label\nNA,"),
    "semicolons.csv": "text;label\nCafé, good;1\nNA;0\nnull;",
    "sep.csv": "sep=:\ntext:label\nCafé, good:1\nNA:0\nnull:",
    "pipes.txt": "text|label\nCafé, good|1\nNA|0\nnull|",
    "tabs.csv": "text\tlabel\nCafé, good\t1\nNA\t0\nnull\t",
    "commas.tsv": CSV,
    "zipped.CSV.gz": gzip.compress(CSV.encode(), mtime=0),
    "lines.jsonl": jsonl(*RECORDS, {}) + "\n",
    "lines.json": jsonl(*RECORDS),
    "lines.txt": jsonl(*RECORDS),
    "array.json": "\ufeff" + json.dumps(RECORDS, indent=1),
    "array.jsonl": json.dumps(RECORDS),
    "wrapped.json.gz": gzip.compress(json.dumps({"data": RECORDS}).encode(), mtime=0),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_gives_the_same_rows(values, name):
    assert values(name, SAVED[name]) == CLEAN
    assert values(name, SAVED[name], TEXTS) == [(text,) for text, _ in CLEAN]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    table=st.lists(st.tuples(st.text("ab é\"',;|\t\n\\#\u2028"), st.sampled_from(["x", 'y"'])), min_size=1),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, table, delimiter, quoting):
    # With both in a cell, each line may pass for a whole row, and the lines then win.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text, _ in table))
    path = tmp_path_factory.mktemp("round") / "a.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("text", "label"), *table])
    assert read_values(locate(path, path.parent), CLASSES) == table


def test_a_row_knows_the_line_where_it_starts(tmp_path):
    found = docs_in(tmp_path / "a.csv", 'sep=,\ntext,label\n"one\ntwo",x\n\nthree,y\n', CLASSES)
    assert [(doc.text, doc.meta.line) for doc in found] == [("one\ntwo", 3), ("three", 6)]
    assert found[1].meta.where.endswith("a.csv, line 6")


@pytest.mark.parametrize(
    "texts",
    [
        ["a", '"unclosed', "c", "d"],
        ['"Quoted"', 'he said "no"'],
        ['"Yes," he said', "b"],
        ['"opens', "between", 'closes"'],
    ],
)
def test_a_tsv_file_that_is_not_csv_keeps_its_quotes(values, texts):
    assert values("a.tsv", "".join(f"{text}\tx\n" for text in texts), NUMBERED) == [(t, "x") for t in texts]


def test_the_quoting_scan_runs_once_for_each_version_of_a_file(tmp_path, values):
    assert values("a.tsv", '"a ""b"""\tx\n', NUMBERED) == [('a "b"', "x")]
    scans = delimited._is_strict_tsv.cache_info().misses
    list(NUMBERED.read(locate("a.tsv", tmp_path)))
    assert delimited._is_strict_tsv.cache_info().misses == scans
    assert values("a.tsv", '"a" b\tx\n', NUMBERED) == [('"a" b', "x")]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('"a",x\n', {"quoting": "QUOTE_NONE"}, ('"a"', "x")),
        ('"a"\t5"\n', {"quoting": 0}, ("a", '5"')),
        ("a::x\n", {"delimiter": "::"}, ("a", "x")),
        ("a,b\tx\n", {"delimiter": "\\t"}, ("a,b", "x")),
        ("Title\nfirst,second\na,x\n", {"header": True}, ("a", "x")),
        ("é,x\n".encode("cp1252"), {"encoding": "cp1252"}, ("é", "x")),
        ("é,x\n".encode("utf-16"), {"encoding": "utf-16"}, ("é", "x")),
        ('["a", "x"]', {"format": "jsonl"}, ("a", "x")),
    ],
)
def test_reader_options(values, content, options, expected):
    assert values("a.csv", content, NUMBERED, **options) == [expected]


def test_decimal_commas(values):
    expected = [("a, b", 3.8), ("c", -0.5), ("d", None)]
    assert values("a.csv", "text;label\na, b;3,800\nc;-0,5\nd;\n", SCORES) == expected
    numbered = reader_of("regression", text=0, label=1)
    assert values("a.csv", "a;3,5\nb;1,5\n", numbered) == [("a", 3.5), ("b", 1.5)]


SENTENCES = [(["#go", "Rome"], ["O", "B-LOC"]), (["#", '"'], ["O", "O"])]
TAGGED = {
    "a.conll": '#go\tO\nRome\tB-LOC\n\t\n#\tO\n"\tO',
    "a.test.annotated": '#go\tO\r\nRome\tB-LOC\r\n\r\n\r\n#\tO\r\n"\tO\r\n',
    "2003.txt": '-DOCSTART- -X- O\n\n# id = 1\n#go NN O\nRome NNP B-LOC\n\n# SYM O\n" SYM O\n',
    "header.tsv": 'word\ttag\n#go\tO\nRome\tB-LOC\n\n#\tO\n"\tO\n',
    "a.jsonl": jsonl(*({"text": "x", "tokens": words, "ner_tags": tags} for words, tags in SENTENCES)),
    "a.tsv": 'words\ttags\n#go Rome\tO B-LOC\n# "\tO O\n',
    "lists.csv": "tokens;tags\n['#go' 'Rome'];['O', 'B-LOC']\n['#', '\"'];['O' 'O']\n",
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_way_to_save_tags_gives_the_same_sentences(values, name):
    assert values(name, TAGGED[name], TAGGING) == SENTENCES
    assert values(name, TAGGED[name], WORDS) == [(words,) for words, _ in SENTENCES]


def test_conll_columns_can_be_chosen(values):
    assert values("a.txt", TAGGED["2003.txt"], reader_of("tagging", label=1))[0][1] == ["NN", "NNP"]


@pytest.mark.parametrize(
    ("name", "content", "reader", "expected"),
    [
        ("a.txt", 'Text, "b\n \n c\td\n', reader_of("classification", text="text"), ['Text, "b', " c\td"]),
        ("a.txt", "a\nb\n", reader_of("classification", text=3), ["a", "b"]),
        ("a.tsv", "a, b\nc, d\n", reader_of("classification", text=3), ["a, b", "c, d"]),
        ("a.csv", "text\na\n", reader_of("classification", text=3), ["a"]),
        ("a.jsonl", jsonl({"sentence": "a"}), reader_of("classification", text=3), ["a"]),
        ("a.csv", 'review\n"a, b"\nc; d\ne; f\n', reader_of("classification", text="review"), ["a, b", "c; d", "e; f"]),
        ("a.json", '["a", "b"]', CLASSES, ["a", "b"]),
        ("a.txt", "I love NYC\nЯ люблю Рим\n", TAGGING, [["I", "love", "NYC"], ["Я", "люблю", "Рим"]]),
        ("a.txt", "I\nam\n\nhere\n", TAGGING, [["I", "am"], ["here"]]),
        ("a.conll", "Words\tO\nfail\tO\n", TAGGING, [["Words", "fail"]]),
        ("a.conll", "I\nam\n", reader_of("tagging", text="tokens"), [["I", "am"]]),
    ],
)
def test_inputs_without_labels(values, name, content, reader, expected):
    assert values(name, content, reader.for_prediction()) == [(value,) for value in expected]


LONG = "x" * (MAX_ROW_CHARS + 1)
DEEP = '{"text": "a", "label": "x", "extra": %s}'
FAULTS = {
    "long-row.csv": ("text,label\na,x\nb,c,x\n", CLASSES, "line 3: expected 2 columns as on line 1, found 3"),
    "short-row.tsv": ("text\tlabel\na\n", CLASSES, "line 2: expected 2 columns"),
    "quote.csv": ('text,label\na,x\n"b,x\nc,y\n', CLASSES, "line 3: a quoted cell .*`quoting: none`"),
    "column.csv": ("text,lable\na,x\n", reader_of("classification", label="label"), "line 1: .*mean 'lable'"),
    "default.csv": ("review,stars\na,1\n", CLASSES, "set `text` .* review, stars"),
    "twice.csv": ("text,label,label\na,x,y\n", CLASSES, "2 columns are called 'label'"),
    "header.csv": ("text,label\na,x\n", NUMBERED, "line 1: this looks like a header"),
    "narrow.csv": ("a\nb\n", NUMBERED, "line 1: `label` is column 1"),
    "word.csv": ("text,label\na,1\nb,high\n", SCORES, "line 3: in `label`, 'high' is not a finite number"),
    "nan.csv": ("text,label\na,nan\n", SCORES, "line 2: .*not a finite number"),
    "inf.jsonl": ('{"text": "a", "label": 1e999}', SCORES, "line 1: .*not a finite number"),
    "thousands.tsv": ("text\tlabel\na\t1,234\n", SCORES, "line 2: .*ambiguous"),
    "empty.csv": ("", CLASSES, "no rows"),
    "empty.json": ("[]", CLASSES, "no rows"),
    "header-only.csv": ("text,label\n", CLASSES, "no rows"),
    "latin.csv": (b"text,label\n" + b"a,x\n" * 5000 + b"\xe9,x\n", CLASSES, "line 5002: .*`encoding`"),
    "wide.csv": (CSV.replace("é", "e").encode("utf-16-le"), CLASSES, "line 1: .*`encoding`"),
    "cut.csv.gz": (gzip.compress(CSV.encode(), mtime=0)[:-12], CLASSES, "not a whole gzip"),
    "cut.jsonl": (jsonl(RECORDS[0]) + '{"text": "b', CLASSES, "line 2: not valid JSON"),
    "cut.json": ('[\n{"text": "a"},\n{"text"}]', CLASSES, "line 3: not valid JSON"),
    "no-text.jsonl": (jsonl(RECORDS[0], {"label": 1}), CLASSES, "line 2: .*`text`"),
    "no-label.jsonl": (jsonl({"text": "a", "class": 1}), CLASSES, "`label` .* text, class"),
    "list.jsonl": (jsonl({"text": "a", "label": [1, 2]}), CLASSES, "line 1: .*expected one value"),
    "surrogate.jsonl": (jsonl({"text": "\ud83d", "label": 1}), CLASSES, "line 1: .*surrogate"),
    "tags.jsonl": (jsonl({"tokens": ["a", "b"], "tags": ["O"]}), TAGGING, "line 1: 2 words, but 1 tags"),
    "no-tag.conll": ("a\tO\nb\n", TAGGING, "line 2: expected 2 columns"),
    "prose.txt": ("just words\n", CLASSES, "plain text"),
    "long.txt": ("a\n" + LONG, TEXTS, "line 2: the line is longer than the limit"),
    "long.csv": ('text,label\n"' + ("x" * 999 + "\n") * 1001, CLASSES, "line 2: a cell is longer"),
    "long.conll": (("x" * 999 + "\tO\n") * 1001, TAGGING, "line 1: the sentence is longer"),
    "deep.jsonl": (DEEP % ("[" * MAX_JSON_DEPTH + "]" * MAX_JSON_DEPTH), CLASSES, "line 1: .*nested deeper"),
    "deeper.json": ("[" * 100_000, CLASSES, "nested deeper"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_gets_one_short_message(values, tmp_path, name):
    content, reader, message = FAULTS[name]
    with pytest.raises(InputError, match=message) as caught:
        values(name, content, reader)
    text = str(caught.value).replace(str(tmp_path), "")
    assert name in text and "\n" not in text and len(text) < 250


def test_input_at_the_limits_is_read(values, monkeypatch):
    assert values("a.txt", f"{LONG[1:]}\n" * 2, TEXTS) == [(LONG[1:],)] * 2
    depth = MAX_JSON_DEPTH - 1
    assert values("a.jsonl", DEEP % ("[[]," + "[" * (depth - 1) + "]" * depth)) == [("a", "x")]
    monkeypatch.setattr(json_records, "MAX_JSON_CHARS", 5)
    assert values("a.json", '["a"]', TEXTS) == [("a",)]
    with pytest.raises(InputError, match="Save it as JSON lines"):
        values("a.json", '["ab"]', TEXTS)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt", "a.jsonl"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    text = "word " * 400
    (tmp_path / name).write_text("text\n" * name.endswith("sv") + f'"{text}"\n' * 4000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in TEXTS.read(locate(name, tmp_path)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 4000
    assert peak < 2_000_000  # a quarter of the file
