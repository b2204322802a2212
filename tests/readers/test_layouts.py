"""The relatives of the layouts in tests/cases: label cells, tagging files, annotation tools, compression."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import pytest

from lockstep.errors import InputError
from lockstep.readers import hub
from lockstep.readers.sources import ReadOptions, Source, locate
from tests.readers.reading import CLASSES, MULTI, SCORES, TAGGING, WORDS, jsonl, read_values, reader_of, values_of
from tests.readers.test_formats import CLEAN, CSV, parquet, xlsx


@pytest.fixture
def docs(tmp_path):
    def write_and_read(name, content, reader):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(reader.read(locate(name, tmp_path)))

    return write_and_read


@pytest.fixture
def values(docs):
    return lambda name, content, reader: values_of(docs(name, content, reader), reader)


@pytest.fixture
def labels(values):
    def of(cells, reader=MULTI):
        return [label for _, label in values("a.jsonl", jsonl(*({"text": "t", "label": c} for c in cells)), reader)]

    return of


@pytest.mark.parametrize(
    "cells",
    [
        ([0, 1, 1], [0, 0, 0]),
        ([0.0, 1.0, 1.0], [False, False, False]),
        ("[0. 1. 1.]", "[0 0 0]"),
        ("[False  True  True]", "(0, 0, 0)"),
        ("tensor([0., 1., 1.])", "array([0, 0, 0], dtype=int8)"),
        ("0 1 1", "0,0,0"),
        ("011", "000"),
        ({"0": 0, "1": 1.0, "2": True}, '{"0": false}'),
        ("{'0': 0, '1': 1, '2': 1}", ""),
        ({"choices": ["1", "2"]}, "{}"),
        ("{1,2}", []),
    ],
)
def test_vectors_and_mappings(labels, cells):
    assert labels(cells) == [["1", "2"], []]


def test_short_lists_of_numbers_are_vectors_only_if_the_whole_column_says_so(labels):
    assert labels([[0, 1], [1, 0]]) == [["1"], ["0"]]
    assert labels([[0, 1], [2]]) == [["0", "1"], ["2"]]
    assert labels([[0, 1]], reader_of("multilabel", labels=["a", "b", "c"])) == [["0", "1"]]
    assert labels(["100", "101"]) == [["100"], ["101"]]


def test_one_label_out_of_a_structure(labels):
    assert labels([["a"], "['b']", {"a": 0, "b": 1.0}, "{'a': 1, 'b': 0}", []], CLASSES) == ["a", "b", "b", "a", None]
    assert labels(["[0, 1, 0]", [1, 0, 0]], CLASSES) == ["1", "0"]
    assert labels(["(0, 1]", "(1, 5]", "010", "[red]"], CLASSES) == ["(0, 1]", "(1, 5]", "010", "[red]"]


@pytest.mark.parametrize(
    ("cells", "reader", "message"),
    [
        ([[0, 1, 1], [1, 0]], MULTI, "line 1: .*looks like a vector"),
        ([[0, 1, 1]] * 200 + [[2]], MULTI, "line 201: .*expected a vector of 3"),
        ([[0.1, 0.9]], MULTI, "looks like a vector"),
        ([[-1, 1, 1]], MULTI, "looks like a vector"),
        ([{"a": 0.7}], MULTI, "'a' is 0.7, and should be 0 or 1"),
        (["{'a': 1, 'b'"], MULTI, "neither JSON nor Python"),
        (["[[0, 4, 'LOC']]"], MULTI, "expected one value"),
        ([[0, 1, 1]], reader_of("multilabel", labels=["a", "b"]), "3 places, and `labels` has 2"),
        (["['a', 'b']"], CLASSES, "kind: multilabel"),
    ],
)
def test_a_structure_that_is_unclear_is_refused(labels, cells, reader, message):
    with pytest.raises(InputError, match=message):
        labels(cells, reader)


def test_fasttext_labels_may_stand_anywhere(values):
    content = "__label__a __label__b one, two\nthree __label__a\nfour\n"
    assert values("a.train", content, MULTI) == [("one, two", ["a", "b"]), ("three", ["a"]), ("four", [])]
    assert values("a.txt", content, MULTI.for_prediction()) == [("one, two",), ("three",), ("four",)]


SENTENCES = [(["see", "New", "York"], ["O", "B-LOC", "I-LOC"]), (["#", "1", "fan"], ["O", "O", "O"])]


def lines(pattern, first="", between="\n"):
    blocks = (
        "".join(
            pattern.format(w=word, t=tag, i=i, s=s, once="" if i > 1 else s) + "\n"
            for i, (word, tag) in enumerate(zip(*sentence, strict=True), 1)
        )
        for s, sentence in enumerate(SENTENCES)
    )
    return first + between.join(blocks)


WORD_ROWS = [(s, word, tag) for s, sentence in enumerate(SENTENCES) for word, tag in zip(*sentence, strict=True)]
LAYOUTS = {
    "ids.csv": lines("{s},{w},{t}", "sentence_id,words,labels\n", ""),
    "ids.tsv": lines("{s}\t{w}\t{t}", "sent_id\ttoken\ttag\n", ""),
    "kaggle.csv": lines("{once},{w},NN,{t}", "Sentence #,Word,POS,Tag\n", ""),
    "gaps.csv": lines("{w} ,{t}", "word,tag\n", ",\n"),
    "ids.jsonl": jsonl(*({"id": s, "word": word, "label": tag} for s, word, tag in WORD_ROWS)),
    "ids.xlsx": xlsx([["Sentence", "Word", "Tag"], *WORD_ROWS]),
    "ids.parquet": parquet(
        **dict(zip(("doc_id", "token", "tag"), map(list, zip(*WORD_ROWS, strict=True)), strict=True))
    ),
    "index.conll": lines("{i} {w} {t}"),
    "index.tsv": lines("{i}\t{w}\t{t}", "#\tsource\t[2020]\tx\n", "\n#\tsource\t[2021]\n"),
    "document.conll": lines("doc/a 0 {i} {w} {t}", "#begin document (doc/a); part 0\n") + "\n#end document\n",
    "tag-first.bio": lines("{t}\t{w}"),
    "blank-last.conll": lines("{w} {t} _"),
    "comments.conll": lines("{w} {t}", "# made by a tool\n#\n", "\n# second\n"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_of_tagged_words(values, name):
    assert values(name, LAYOUTS[name], TAGGING) == SENTENCES
    assert values(name, LAYOUTS[name], WORDS) == [(words,) for words, _ in SENTENCES]


def test_group_names_any_column(values):
    named, numbered = reader_of("tagging", group="utterance"), reader_of("tagging", group=0, text=1, label=2)
    assert values("a.csv", lines("{s},{w},{t}", "utterance,word,tag\n", ""), named) == SENTENCES
    for name in ("a.tsv", "a.txt"):
        assert values(name, lines("{s}\t{w}\t{t}", between=""), numbered) == SENTENCES
    assert values("b.txt", "see New York\n", named.for_prediction()) == [(SENTENCES[0][0],)]
    with pytest.raises(InputError, match="no column 'utterance' for `group`"):
        values("a.csv", LAYOUTS["ids.csv"], named)


def test_a_side_column_shows_the_header_above_numbered_columns(values):
    numbered = reader_of("tagging", text=1, label=2)
    assert values("a.csv", lines("{s},{w},{t}", "sentence_id,form,bio\n", ""), numbered) == SENTENCES
    assert values("a.csv", "id,a b,O O\nid2,c,O\n", numbered) == [(["a", "b"], ["O", "O"]), (["c"], ["O"])]


@pytest.mark.parametrize("kind", ["ranking", "embedding"])
def test_a_record_without_its_grade_has_no_label(docs, kind):
    content = jsonl({"q": "a", "p": "b", "grade": 1}, {"q": "c", "p": "d"})
    found = docs("a.jsonl", content, reader_of(kind, text=["q", "p"], label="grade"))
    assert [doc.meta.labelled for doc in found] == [True, False]


def test_tagged_words_are_not_read_as_pairs(values):
    with pytest.raises(InputError, match="is CoNLL, which has a tag per word"):
        values("a.conll", lines("{w} {t}"), reader_of("embedding", text=[0, 1]))


@pytest.mark.parametrize("content", [lines("{i} {w}"), lines("{w} {t} {t} _"), "\n".join([lines("NN {w}")] * 2)])
def test_default_columns_that_cannot_be_words_and_tags_are_refused(values, content):
    with pytest.raises(InputError, match="Set `text` and `label` to the numbers"):
        values("a.conll", content, TAGGING)


def studio(text, *values, **more):
    results = [{"from_name": f"c{i}", "value": value} for i, value in enumerate(values)]
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": results, **more}]}


def test_rows_that_an_annotator_skipped_or_rejected_have_no_label(values):
    tasks = [studio("a", {"choices": ["x", "y"]}), studio("b", was_cancelled=True), studio("c") | {"annotations": []}]
    assert values("a.json", json.dumps(tasks), MULTI) == [("a", ["x", "y"]), ("b", None), ("c", None)]
    answers = jsonl(*({"text": "a", "accept": ["x"], "answer": answer} for answer in ("accept", "reject", "ignore")))
    assert values("a.jsonl", answers, CLASSES) == [("a", "x"), ("a", None), ("a", None)]
    two = json.dumps([studio("a", {"choices": ["x"]}, {"rating": 4})])
    assert values("a.json", two, reader_of("regression", label="c1")) == [("a", 4)]
    with pytest.raises(InputError, match=r"the controls c0, c1\. Set `label`"):
        values("a.json", two, CLASSES)


def zipped(content, names=("data/", "__MACOSX/._a.csv", "data/a.csv")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content * (not name.endswith("/")))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.csv.bz2", bz2.compress), ("a.csv.xz", lzma.compress), ("a.zip", zipped), ("a[1].csv", gzip.compress)],
)
def test_compressed_files_are_read_and_cut_ones_refused(values, name, compress):
    assert values(name, compress(CSV.encode()), CLASSES) == CLEAN
    with pytest.raises(InputError, match="is not a whole"):
        values(name, compress(CSV.encode())[:-12], CLASSES)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped(b"text,label", ["train.csv", "test.csv"]), "holds train.csv, test.csv.*Unpack it"),
        ("a.tar.gz", gzip.compress(b"", mtime=0), "Unpack it"),
        ("a.csv", "text,label\na,é".encode()[:-1], "line 2: .*cut short"),
        ("a.csv", b"text,label\na,x" + bytes(99), "line 2: the file is damaged"),
    ],
    ids=["zip", "tar", "cut", "zeros"],
)
def test_archives_and_damaged_files_get_a_message(values, name, content, message):
    with pytest.raises(InputError, match=message):
        values(name, content, CLASSES)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_set_is_known_by_its_rows_and_a_float_label_of_minus_one_is_empty(monkeypatch, streaming):
    import datasets

    scores = {"first": [2.5, -1.0], "new card": [2.5, -1.0], "new rows": [-0.5, -1.0]}

    def load_dataset(*_, revision, **__):
        return datasets.Dataset.from_dict({"text": ["a", "b"], "label": scores[revision]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    first, same, other = (
        Source("x", ReadOptions(), dataset=hub.HubSet("a/b", None, "train", commit, streaming)) for commit in scores
    )
    assert first.fingerprint() == same.fingerprint() != other.fingerprint()
    assert (
        first.commit_fingerprint() == "1a20ff5c696a2f45dc92bf59911866b0d9d83d83311a17af0a55921d38efccc7"
    )  # as release 1 gave
    assert read_values(first, SCORES) == [("a", 2.5), ("b", None)]
    assert read_values(other, SCORES) == [("a", -0.5), ("b", -1)]
