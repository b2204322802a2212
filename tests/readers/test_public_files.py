"""The public data sets, read in place with no reader settings."""

import csv
from collections import Counter
from pathlib import Path

import pytest

from lockstep.readers.sources import locate
from tests.readers.reading import CLASSES, TAGGING, TEXTS, WORDS, read_values, reader_of

pytestmark = pytest.mark.public_data
DATA = Path(__file__).parents[3] / "shared" / "data"


def values(spec, reader):
    return read_values(locate(spec, DATA), reader)


@pytest.mark.parametrize(
    ("task", "texts", "label", "counts"),
    [
        ("CoLA", [3], 1, (8551, 1043)),
        ("SST-2", ["sentence"], "label", (67349, 872)),
        ("MRPC", ["#1 String", "#2 String"], "Quality", (3668, 408)),
        ("RTE", ["sentence1", "sentence2"], "label", (2490, 277)),
        ("STS-B", ["sentence1", "sentence2"], "score", (5749, 1500)),
    ],
)
def test_glue_keeps_its_quotes(task, texts, label, counts):
    kind, convert = ("regression", float) if task == "STS-B" else ("classification", str)
    for split, count in zip(("train", "dev"), counts, strict=True):
        with (DATA / "glue" / task / f"{split}.tsv").open(encoding="utf-8-sig", newline="") as file:
            reader = (csv.reader if task == "CoLA" else csv.DictReader)(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            expected = [(*(row[text] for text in texts), convert(row[label])) for row in reader]
        assert len(expected) == count
        assert values(f"glue/{task}/{split}.tsv", reader_of(kind, text=texts, label=label)) == expected


@pytest.mark.parametrize(("split", "count", "several"), [("train", 43410, 7102), ("dev", 5426, 878)])
@pytest.mark.addon("multilabel")
def test_goemotions_loses_its_quoting(split, count, several):
    rows = values(f"goemotions/{split}.tsv", reader_of("multilabel", text=0, label=1))
    with (DATA / "goemotions" / f"{split}.tsv").open(encoding="utf-8", newline="") as file:
        assert rows == [(text, labels.split(",")) for text, labels, _ in csv.reader(file, delimiter="\t")]
    assert (len(rows), sum(len(labels) > 1 for _, labels in rows)) == (count, several)


@pytest.mark.parametrize(("split", "count", "multiline"), [("train", 10003, 10), ("test", 3080, 3)])
def test_banking77(split, count, multiline):
    rows = values(f"banking77/{split}.csv", reader_of("classification", label="category"))
    with (DATA / "banking77" / f"{split}.csv").open(encoding="utf-8", newline="") as file:
        assert rows == [tuple(row) for row in csv.reader(file)][1:]
    assert (len(rows), sum("\n" in text for text, _ in rows)) == (count, multiline)
    assert len({label for _, label in rows}) == 77


@pytest.mark.parametrize(
    ("name", "count"), [("wnut17train.conll", 3394), ("emerging.dev.conll", 1009), ("emerging.test.annotated", 1287)]
)
def test_wnut17(name, count):
    rows = values(f"wnut17/{name}", TAGGING)
    assert len(rows) == count
    assert len({tag for _, tags in rows for tag in tags}) == 13
    assert values(f"wnut17/{name}", WORDS) == [(words,) for words, _ in rows]
    if "train" in name:
        initials = Counter(word[0] for words, _ in rows for word in words)
        assert (initials["#"], initials['"']) == (828, 278)


@pytest.mark.parametrize(("split", "count", "length"), [("dev", 2001, 25147), ("test", 2077, 25094)])
@pytest.mark.addon("formats")
def test_universal_dependencies(split, count, length):
    rows = values(f"ud_english_ewt/en_ewt-ud-{split}.conllu", TAGGING)
    assert (len(rows), sum(len(words) for words, _ in rows)) == (count, length)
    assert len({tag for _, tags in rows for tag in tags}) == 17


@pytest.mark.addon("qa")
def test_xquad():
    rows = values("xquad_en/xquad.en.json", reader_of("qa"))
    assert (len(rows), len({context for _, context, _ in rows})) == (1190, 240)
    assert all(context[start : start + len(text)] == text for _, context, [(text, start)] in rows)


@pytest.mark.parametrize(("split", "count", "unknown"), [("valid", 3760 - 1299, 11718), ("test", 4358 - 1467, 15218)])
def test_wikitext(split, count, unknown):
    rows = values(f"wikitext2/{split}.txt", TEXTS)
    assert (len(rows), sum(text.count("<unk>") for (text,) in rows)) == (count, unknown)


@pytest.mark.addon("formats")
def test_review_polarity():
    rows = values("review_polarity", CLASSES)
    assert Counter(label for _, label in rows) == {"pos": 400, "neg": 400}
    assert sum(len(text.split()) > 512 for text, _ in rows) == 592
