"""The bundled example data is well formed, and its validation files do not repeat its training files."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "src" / "lockstep" / "examples"
SETS = ["intent", "ner", "repairs", "similarity"]
SPLITS = ["train", "val"]
NEAR_COPY_OVERLAP = 0.7


def read_table(path: Path, delimiter: str) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter, strict=True)
    return [dict(zip(header, row, strict=True)) for row in rows]


def read_intent(split: str) -> list[dict[str, str]]:
    return read_table(EXAMPLES / "intent" / f"{split}.csv", ",")


def read_similarity(split: str) -> list[dict[str, str]]:
    return read_table(EXAMPLES / "similarity" / f"{split}.tsv", "\t")


def read_ner(split: str) -> list[list[list[str]]]:
    """Return each sentence as a list of [word, tag] pairs."""
    blocks = (EXAMPLES / "ner" / f"{split}.conll").read_text(encoding="utf-8").strip().split("\n\n")
    return [[line.split("\t") for line in block.splitlines()] for block in blocks]


def read_texts(name: str, split: str) -> list[str]:
    """Return every text in a file, counting the two sides of a pair separately."""
    if name == "intent":
        return [row["text"] for row in read_intent(split)]
    if name == "repairs":
        lines = (EXAMPLES / name / f"{split}.jsonl").read_text(encoding="utf-8").splitlines()
        return [json.loads(line)["text"] for line in lines]
    if name == "ner":
        return [" ".join(word for word, _ in sentence) for sentence in read_ner(split)]
    return [row[column] for row in read_similarity(split) for column in ("sentence1", "sentence2")]


def read_labels(name: str, split: str) -> set[str]:
    if name == "intent":
        return {row["label"] for row in read_intent(split)}
    return {tag for sentence in read_ner(split) for _, tag in sentence}


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


@pytest.mark.parametrize("name", SETS)
def test_validation_has_no_near_copy_of_a_training_text(name: str) -> None:
    train = {text: set(words(text)) for text in read_texts(name, "train")}
    val = {text: set(words(text)) for text in read_texts(name, "val")}
    near_copies = [
        (val_text, train_text)
        for val_text, a in val.items()
        for train_text, b in train.items()
        if len(a & b) / len(a | b) >= NEAR_COPY_OVERLAP
    ]
    assert near_copies == []


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", SETS)
def test_no_text_is_repeated_in_a_file(name: str, split: str) -> None:
    counts = Counter(" ".join(words(text)) for text in read_texts(name, split))
    assert counts
    assert [text for text, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("name", ["intent", "ner"])
def test_every_validation_label_occurs_in_training(name: str) -> None:
    assert read_labels(name, "val") <= read_labels(name, "train")


@pytest.mark.parametrize("split", SPLITS)
def test_bio_tags_are_well_formed(split: str) -> None:
    for sentence in read_ner(split):
        previous = "O"
        for _, tag in sentence:
            assert re.fullmatch(r"O|[BI]-(PER|ORG|LOC)", tag), sentence
            if tag.startswith("I-"):
                assert previous[2:] == tag[2:], sentence
            previous = tag


@pytest.mark.parametrize("split", SPLITS)
def test_similarity_scores_cover_zero_to_five_in_halves(split: str) -> None:
    assert {float(row["score"]) for row in read_similarity(split)} == {half / 2 for half in range(11)}


def test_every_ticket_has_one_answer_and_copies_agree() -> None:
    pile, answers = (read_table(EXAMPLES / "tickets" / name, ",") for name in ("pile.csv", "answers.csv"))
    teams = {row["id"]: row["team"] for row in answers}
    assert list(teams) == [row["id"] for row in pile] and "team" not in pile[0]
    labelled = {(" ".join(words(row["body"])), teams[row["id"]]) for row in pile}
    assert len(labelled) == len(dict(labelled)) == len(pile) - 10
