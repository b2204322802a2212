"""The relatives of the layouts in tests/cases: tagging files, compression and the hub."""

import bz2
import gzip
import lzma

import pytest

from lockstep.errors import InputError
from lockstep.readers import hub
from lockstep.readers.sources import ReadOptions, Source
from tests.readers.reading import (
    CLASSES,
    CLEAN,
    CSV,
    SCORES,
    TAGGING,
    WORDS,
    jsonl,
    read_values,
    reader_of,
    values_in,
)


@pytest.fixture
def values(tmp_path):
    return lambda name, content, reader=CLASSES, **options: values_in(tmp_path / name, content, reader, **options)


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


@pytest.mark.parametrize("content", [lines("{i} {w}"), lines("{w} {t} {t} _"), "\n".join([lines("NN {w}")] * 2)])
def test_default_columns_that_cannot_be_words_and_tags_are_refused(values, content):
    with pytest.raises(InputError, match="Set `text` and `label` to the numbers"):
        values("a.conll", content, TAGGING)


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.csv.bz2", bz2.compress), ("a.csv.xz", lzma.compress), ("a[1].csv", gzip.compress)],
)
def test_compressed_files_are_read_and_cut_ones_refused(values, name, compress):
    assert values(name, compress(CSV.encode()), CLASSES) == CLEAN
    with pytest.raises(InputError, match="is not a whole"):
        values(name, compress(CSV.encode())[:-12], CLASSES)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar.gz", gzip.compress(b"", mtime=0), "Unpack it"),
        ("a.csv", "text,label\na,é".encode()[:-1], "line 2: .*cut short"),
        ("a.csv", b"text,label\na,x" + bytes(99), "line 2: the file is damaged"),
    ],
    ids=["tar", "cut", "zeros"],
)
def test_tar_archives_and_damaged_files_get_a_message(values, name, content, message):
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
