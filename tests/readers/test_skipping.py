"""`skip_rows` and `skip_labels` skip what they name, and never do nothing in silence."""

from dataclasses import replace

import pandas as pd
import pytest

from lockstep.data.checks import check_data, inspect_data
from lockstep.data.prepare import unlabelled_docs
from lockstep.errors import InputError
from tests.readers.reading import CLASSES, docs_in, jsonl
from tests.support import corpus
from tests.support.feeds import CASES, table, values
from tests.support.needs import with_addon

SURVEY = CASES / "survey_headers" / "train.csv"
ANSWERS = [(row["Q1"], row["Q2"]) for row in table("survey_headers", "train.csv")[2:]]
KEYS = {"kind": "classification", "text": "Q1", "label": "Q2"}
FORMS = ["csv", "tsv", with_addon("formats", "xlsx"), with_addon("formats", "parquet")]


def saved(frame, folder, form):
    path = folder / f"a.{form}"
    if form in ("csv", "tsv"):
        frame.to_csv(path, index=False, sep="," if form == "csv" else "\t")
    else:
        (frame.to_excel if form == "xlsx" else frame.to_parquet)(path, index=False)
    return path.name


@pytest.mark.parametrize("form", FORMS)
def test_a_surveys_further_headers_are_named_and_then_skipped(prepare, tmp_path, form):
    keys, line = KEYS | {"train": saved(pd.read_csv(SURVEY), tmp_path, form)}, 2 if form == "parquet" else 3
    for too_few in (0, 1):
        with pytest.raises(InputError, match=rf"line {line}: .*Set `skip_rows: 2`"):
            prepare(**keys, skip_rows=too_few)
    for streaming in (False, True):
        feed = prepare(**keys, skip_rows=2, streaming=streaming)["train"]["t"]
        assert values(feed) == ANSWERS and (len(feed), len(feed.task.labels)) == (60, 3)
        assert next(iter(feed.docs)).meta.line == line + 1
    assert len(prepare(**keys, skip_rows=5)["train"]["t"]) == 57


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["classification", "regression", with_addon("multilabel", "multilabel")])
def test_a_header_of_no_known_tool_is_never_learnt(prepare, tmp_path, kind, form):
    rows = [("What went wrong?", "How bad was it?"), *((f"red {i}", str(i % 3)) for i in range(30))]
    keys = KEYS | {"kind": kind, "train": saved(pd.DataFrame(rows, columns=["Q1", "Q2"]), tmp_path, form)}
    with pytest.raises(InputError, match=r"part of the header, set \S*skip_rows: 1"):
        check_data(prepare(**keys))
    check_data(prepare(**keys, skip_rows=1))


def test_a_rare_class_may_come_first(prepare, tmp_path):
    frame = pd.DataFrame([("a", "odd"), *((f"red {i}", "xy"[i % 2]) for i in range(30))], columns=["Q1", "Q2"])
    check_data(splits := prepare(**KEYS, train=saved(frame, tmp_path, "csv")))
    assert any("If it is part of the header" in verdict.finding for verdict in inspect_data(splits))
    check_data(prepare(**KEYS, train=saved(frame[::-1], tmp_path, "csv")))
    corpus.write_rows(tmp_path / "a.jsonl", frame.to_dict("records"))
    check_data(prepare(**KEYS, train="a.jsonl"))


def test_rows_are_counted_below_each_header_and_keep_their_lines(tmp_path):
    part = 'text,label\n\n"Your\nanswer",Class\n,\nred,a\n'
    docs = docs_in(tmp_path / "a.csv", f"A title\n{part}{part}", CLASSES, skip_rows=2)
    assert [(doc.text, doc.meta.line) for doc in docs] == [("red", 7), ("red", 13)]


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.jsonl", jsonl({"text": "a", "label": "x"}), {}, "is for a table with a header"),
        ("a.conll", "a O\n", {"kind": "tagging"}, "is for a table with a header"),
        ("a.txt", "a\nb\n", {"kind": "mlm"}, "is for a table with a header"),
        ("a.csv", "a,x\nb,y\n", {"text": 0, "label": 1}, "If there is one, set `header: true`"),
    ],
)
def test_skip_rows_is_refused_where_there_is_no_header(prepare, tmp_path, name, content, keys, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"`skip_rows`.*{message}"):
        prepare(**{"kind": "classification", "train": name, "skip_rows": 1} | keys)


def test_other_files_lose_no_row_in_silence(prepare, tmp_path, caplog):
    frame = pd.DataFrame(ANSWERS[:5], columns=["Q1", "Q2"])
    corpus.write_rows(tmp_path / "a.jsonl", frame.to_dict("records"))
    plain = saved(frame, tmp_path, "csv")
    splits = prepare(**KEYS, train=str(SURVEY), val="a.jsonl", test=plain, skip_rows=2)
    assert (len(splits["val"]["t"]), len(splits["test"]["t"])) == (5, 3)
    assert caplog.text.count("skips 2 rows below the header") == 1 and "header of a.csv too" in caplog.text
    task = splits["train"]["t"].task
    assert [doc.text for doc in unlabelled_docs(task, SURVEY, tmp_path)] == [text for text, _ in ANSWERS]
    assert len(list(unlabelled_docs(task, plain, tmp_path))) == 5
    assert len(list(unlabelled_docs(task, plain, tmp_path, typed=["skip_rows"]))) == 3
    with pytest.raises(InputError, match="`skip_rows` is for a table"):
        unlabelled_docs(task, "a.jsonl", tmp_path, typed=["skip_rows"])


@pytest.mark.addon("relations")
def test_a_skipped_type_of_link_is_no_link(case, caplog):
    every, _ = case("no_relation", val="train.jsonl")
    real, _ = case("no_relation", val="train.jsonl", skip_labels=["no_relation"])
    assert real.task.labels == [label for label in every.task.labels if label != "no_relation"] != every.task.labels
    for before, after in zip(every.docs, real.docs, strict=True):
        assert after.spans == before.spans
        assert after.links == [link for link in before.links if link.label != "no_relation"]
    assert "rows have a label that `skip_labels` leaves out" in caplog.text
    assert "skip_labels: ['no_relation']" in every.task.doubts()[0].finding and not real.task.doubts()

    # With every second real link found, F1 owes nothing to the other pairs.
    found = [doc.links for doc in every.docs]
    right = [link for links in found for link in links if link.label != "no_relation"]
    numbers, f1 = iter(range(len(right))), real.task.metrics()["f1"]
    predicted = [replace(doc, links=[link for link in doc.links if next(numbers) % 2]) for doc in real.docs]
    half = len(right) // 2
    assert f1(predicted, list(map(real.task.true_doc, real.docs))) == pytest.approx(2 * half / (half + len(right)))


@pytest.mark.parametrize(
    ("kind", "cells", "left"),
    [
        ("classification", [["x"], "a", ["b"]], [None, ["a"], ["b"]]),
        with_addon("multilabel", "multilabel", ["a,x", ["x"], [], {"b": 1, "x": 0}], [["a"], None, [], ["b"]]),
        ("tagging", ["B-x I-x", "B-x B-a"], [["O", "O"], ["O", "B-a"]]),
        with_addon("raw_text", "tagging", [[[0, 3, "x"], [4, 7, "a"]]], [["O", "B-a"]]),
        with_addon("raw_text", "tagging", [[[0, 7, "x"], [4, 7, "a"]]], [["O", "B-a"]]),
        with_addon("spans", "spans", [[[0, 7, "x"], [4, 7, "a"]], [[0, 3, "x"]]], [["a"], []]),
    ],
)
def test_a_skipped_label_is_left_out_of_any_annotation(feed_of, kind, cells, left):
    feed = feed_of(kind, [{"text": "red cat", "label": cell} for cell in cells], skip_labels=["x"])
    docs = list(feed.docs.with_unlabelled())
    assert [doc.label_names() if doc.meta.labelled else None for doc in docs] == left
    assert not any("x" in label for label in feed.task.labels)
    assert not any(span.label == "x" for doc in docs for span in doc.spans or ())
    assert not any("overlap" in remark for remark in feed.survey.remarks)


def test_skip_labels_that_skip_nothing_are_named(prepare, tmp_path):
    def findings(**keys):
        return " ".join(verdict.finding for verdict in inspect_data(prepare(kind="classification", **keys)))

    corpus.write_rows(tmp_path / "a.jsonl", [{"text": "a", "label": label} for label in ("red", "unsure")])
    corpus.write_rows(tmp_path / "b.jsonl", [{"text": "b", "label": label} for label in ("red", "Unsure")])
    assert "nothing is skipped. Did you mean 'unsure'?" in findings(train="a.jsonl", skip_labels=["Unsure"])
    assert "nothing is skipped" not in findings(train="a.jsonl", test="b.jsonl", skip_labels=["Unsure"])
    corpus.write_rows(tmp_path / "a.jsonl", [{"text": "red cat a", "label": "ADJ NOUN X"}])
    with pytest.raises(InputError, match="`skip_labels` cannot leave out the label 'X'"):
        check_data(prepare(kind="tagging", train="a.jsonl", skip_labels=["X"]))
