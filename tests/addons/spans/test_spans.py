"""`kind: spans`: its loss, what it can find, and that the rest of Lockstep works with it."""

import json
import math
import random
import re
from dataclasses import replace
from itertools import combinations

import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import logsigmoid

import lockstep as package
from lockstep.addons.spans.overlaps import CROSSING, NESTED, SEVERAL_TYPES, Overlaps, ways_in
from lockstep.addons.spans.task import Spans
from lockstep.data.cache import Cache
from lockstep.data.checks import inspect_data
from lockstep.data.prepare import Preparer
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.model.inference import ScoredBatch
from lockstep.storage.saved_model import record_of
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Batch, part_windows
from lockstep.tasks.labels import Decisions
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer
from tests.addons.spans.rows import marked, record
from tests.support import corpus, encoders
from tests.support.logits import learnt_logits, random_logits, task_and_batch
from tests.support.results import approximately
from tests.support.serving import ask, serving

HOSTILE = "<script>alert(1)</script>"


def as_set(entities):
    return {(each["start"], each["end"], each["label"]) for each in entities}


@pytest.fixture
def splits_of(tmp_path):
    """The sets of a task called `t`, with no model."""

    def splits(records, length=48, kind="spans", **keys):
        corpus.write_rows(tmp_path / "a.jsonl", records)
        preparer = Preparer(tmp_path, Cache(tmp_path / "cache"), 0)
        spec = TaskSpec(kind=kind, train="a.jsonl", **keys)
        task = preparer.task("t", spec, Tokenizer(encoders.tokenizer("bert")), Decisions(length))
        return preparer.splits({"t": task})

    return splits


def plain_loss(vectors, spans, types):
    """One window's loss, a pair at a time. `vectors` are [words, first or last token, outputs]."""
    turns = 10_000 ** -(torch.arange(16.0, dtype=torch.float64) / 16)
    total, mean = 0.0, vectors.mean(1)
    for first in range(len(vectors)):
        for last in range(first, len(vectors)):
            query, key = (
                torch.complex(*vectors[first, 0, :32].chunk(2)),
                torch.complex(*vectors[last, 1, 32:64].chunk(2)),
            )
            logit = (query.conj() * key * torch.exp(1j * turns * (last - first))).real.sum() / math.sqrt(32)
            logit = (
                logit + vectors[first, 0, 64] + vectors[last, 1, 65] + logsigmoid(mean[first + 1 : last + 1, 66]).sum()
            )
            true = {label for *pair, label in spans if pair == [first, last]}
            total -= logsigmoid(logit if true else -logit)
            for label in range(types) if true else ():
                logit = vectors[first, 0, 67 + label] + vectors[last, 1, 67 + types + label]
                logit = logit + mean[first : last + 1, 67 + 2 * types + label].mean()
                total -= logsigmoid(logit if label in true else -logit)
    return total


def test_the_loss_is_that_of_a_plain_loop_over_pairs(splits_of):
    rows = [
        marked("red new oslo cats", ("new oslo", "A"), ("oslo", "A"), ("oslo", "B"), ("red new", "B")) | {"w": 2},
        marked("the " * 34 + "walking dog", ("walking dog", "B")) | {"w": 1},
        marked("a cat") | {"w": 0.5},
    ]
    in_words = [[(1, 2, 0), (2, 2, 0), (2, 2, 1), (0, 1, 1)], [(34, 35, 1)], []]
    task, batch = task_and_batch(splits_of(rows, weight="w"))
    assert batch.examples[0].picks == [1, 1, 2, 2, 3, 3, 4, 5]
    logits = random_logits(task, batch)
    by_row = zip(rows, logits.split(batch.picks_per_example), in_words, strict=True)
    wanted = sum(row["w"] * plain_loss(own.unflatten(0, (-1, 2)), spans, 2) for row, own, spans in by_row)
    assert float(task.loss(logits, batch)) == pytest.approx(float(wanted), rel=1e-9)


def test_a_long_rows_windows_may_go_to_different_micro_batches(splits_of):
    task, batch = task_and_batch(splits_of([marked("the dog " * 20 + "new oslo", ("the dog", "A"), ("oslo", "B"))], 12))
    logits, parts = random_logits(task, batch), part_windows(batch.examples[0], 24, task.targets_per)
    by_part = zip(logits.split([len(part.picks) for part in parts]), parts, strict=True)
    total = sum(task.loss(own, Batch([part])) for own, part in by_part)
    assert len(parts) > 2 and float(total) == pytest.approx(float(task.loss(logits, batch)), rel=1e-12)


def test_it_finds_overlapping_spans_in_any_window_inside_words_and_without_spaces(splits_of):
    rng = random.Random(0)
    rows = [record(rng, number) for number in range(8)]
    rows.append(marked("我在北京大学读书", ("北京大学", "CITY"), ("北京", "NAME"), ("大学读", "SHADE")))
    rows += [marked("see oslo at 7pm", ("7", "NAME"), ("7pm", "STOP"))] * 3
    task, batch = task_and_batch(splits_of(rows, length=10))
    assert max(len(example.lengths) for example in batch.examples) > 3
    for row, result in zip(rows, map(task.result, task.decode(learnt_logits(task, batch), batch)), strict=True):
        assert sorted(map(list, as_set(result["entities"]))) == sorted(row["label"]) and len(result["score"]) > 1
        assert all(each["text"] == row["text"][each["start"] : each["end"]] for each in result["entities"])
        assert len(result["entities"]) == len(row["label"])


def test_a_span_that_cannot_be_found_counts_as_missed_and_is_announced(splits_of, tmp_path, caplog):
    wide = "new " + "very " * 12 + "old"
    rows = [marked(f"see {wide} oslo", (wide, "A"), ("oslo", "A"))]
    corpus.write_rows(tmp_path / "b.jsonl", [marked("a dog", ("dog", "UNSEEN")), marked("oslo", ("oslo", "A"))])
    splits = splits_of(rows, length=10, val="b.jsonl")
    task, batch = task_and_batch(splits)
    batch = Batch([*batch.examples, splits["val"]["t"].file[0]])
    f1 = task.metrics()["f1"]
    f1.update(*task.metric_inputs(learnt_logits(task, batch), batch))
    assert float(f1.compute()) == 2 * 1 / (1 + 3)
    assert any("1 of 1 train rows have a span that no window holds" in each.finding for each in inspect_data(splits))
    assert "b.jsonl, line 1: the type 'UNSEEN' is not in t's training data. 1 of 2 types are unknown" in caplog.text


def test_spans_overlap_only_in_the_ways_that_training_has(splits_of):
    scores = {(0, 3, "A"): 0.9, (1, 2, "B"): 0.8, (2, 4, "B"): 0.7, (0, 3, "B"): 0.6, (4, 5, "A"): 0.5}
    assert ways_in(scores) == {NESTED, CROSSING, SEVERAL_TYPES} and not ways_in([(0, 3, "A"), (3, 5, "A")])
    for way, lost in {NESTED: (1, 2, "B"), CROSSING: (2, 4, "B"), SEVERAL_TYPES: (0, 3, "B")}.items():
        assert scores.keys() - set(Overlaps({way}, [{"A", "B"}]).likeliest(scores)) == {lost}
    rows = [marked("see new oslo", ("new oslo", "A"), ("oslo", "B"))]
    for constrained, wanted in ((True, {NESTED}), (False, {NESTED, CROSSING, SEVERAL_TYPES})):
        task, batch = task_and_batch(splits_of(rows, options={"constrained": constrained}))
        (everything,) = task.decode(torch.full((len(batch.picks), task.outputs), 3.0).double(), batch)
        assert ways_in(as_set(task.result(everything)["entities"])) == wanted


def test_the_ways_of_overlapping_are_those_of_a_look_at_every_pair():
    rng = random.Random(0)
    for _ in range(2000):
        spans = {(*sorted(rng.sample(range(9), 2)), rng.choice("AB")) for _ in range(rng.randint(0, 5))}
        wanted = set()
        for one, other in combinations([set(range(*span[:2])) for span in spans], 2):
            if one & other:
                wanted.add(SEVERAL_TYPES if one == other else NESTED if one < other or other < one else CROSSING)
        assert ways_in(spans) == wanted


def test_an_updates_new_type_may_overlap_old_ones_though_no_file_has_overlaps(splits_of):
    task, _ = task_and_batch(splits_of([marked("new oslo", ("new", "A"), ("oslo", "B"))]))
    for added in "CD":
        survey = replace(task.survey, counts={added: 1}, inherited=task.labels, previous_task=record_of(task))
        task = Spans("t", task.spec, survey, Decisions(task.max_length), task.tokenizer)
    scores = {(0, 3, "A"): 0.9, (1, 2, "B"): 0.8, (1, 2, "C"): 0.7, (1, 3, "C"): 0.6, (1, 2, "D"): 0.5}
    assert task.overlaps.likeliest(scores) == [(0, 3, "A"), (1, 2, "C"), (1, 2, "D")]


def test_a_batch_with_no_span_or_no_word_has_a_loss_and_results(splits_of):
    task, _ = task_and_batch(splits_of([marked("a cat", ("cat", "A"))]))
    for texts in ([""], ["", "a"]):
        batch = Batch(examples_of(task, [Doc.from_words(text.split()) for text in texts]))
        logits = torch.full((len(batch.picks), task.outputs), -1.0, requires_grad=True)
        task.loss(logits, batch).backward()
        assert logits.grad.isfinite().all() and task.result(task.decode(logits.detach(), batch)[0])["entities"] == []


def test_autocast_hardly_changes_a_long_windows_loss(splits_of):
    task, batch = task_and_batch(splits_of([marked("dog " * 400 + "new oslo", ("new oslo", "A"))], length=512))
    logits = random_logits(task, batch).float()
    logits[:, :64] = 0  # the dot products, which autocast does round
    with torch.autocast("cpu", torch.bfloat16):
        rounded = task.loss(logits, batch)
    assert float(rounded) == pytest.approx(float(task.loss(logits.double(), batch)), rel=1e-5)


def test_no_tensor_grows_with_pairs_times_types_or_with_padding(splits_of):
    long = marked("dog " * 500, ("dog " * 499 + "dog", "0"))
    task, batch = task_and_batch(splits_of([long, *(marked("a cat", ("cat", str(n))) for n in range(200))], length=512))
    logits, largest = random_logits(task, batch).requires_grad_(), 0

    class Largest(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            nonlocal largest
            result = function(*args, **kwargs or {})
            largest = max(largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Largest():
        task.loss(logits, batch)
        task.decode(logits.detach(), batch)
    assert 500 * 500 <= largest <= logits.numel()


@pytest.mark.parametrize(
    ("label", "keys", "message"),
    [
        ([[0, 1, "A"]] * 2001, {}, r"line 2: .*2,001 spans, and the limit is 2,000"),
        ([[0, 1, list(map(str, range(2001)))]], {}, r"line 2: .*2,001 spans"),
        ([[0, 1]], {}, r"line 2: .*expected a span such as"),
        (["O", "B-A"], {}, r"line 2: .*For tags, set `kind: tagging`"),
        ([[0, 1, "B"]], {"labels": ["A"]}, r"line 2: the label 'B' is not in tasks.t.labels"),
        ([], {"options": {"threshold": 2}}, r"options.threshold is 2; it should be less than 1"),
        ([], {"class_weights": "balanced"}, r"class_weights: the kind spans does not use it"),
    ],
)
def test_bad_input_is_refused_with_its_line_or_key(splits_of, label, keys, message):
    with pytest.raises(InputError, match=message):
        splits_of([marked("a cat", ("cat", "A")), {"text": "a dog", "label": label}], **keys)


def test_only_tagging_warns_of_overlaps_and_it_points_here(splits_of, caplog):
    rows = [marked("new oslo", ("new oslo", "A"), ("oslo", "B"))]
    splits_of(rows)
    assert "overlap" not in caplog.text
    splits_of(rows, kind="tagging")
    assert "To learn all, set `kind: spans`" in caplog.text


@pytest.mark.addon("formats")
def test_each_annotation_tools_export_gives_the_same_spans(splits_of):
    text, spans = "see new oslo", [(4, 12, "A"), (8, 12, "A"), (8, 12, "B")]
    results = [
        {"value": {"start": 4, "end": 12, "labels": ["A"]}},
        {"value": {"start": 8, "end": 12, "labels": ["A", "B"]}},
    ]
    for export in (
        {"text": text, "entities": [{"start_offset": a, "end_offset": b, "label": name} for a, b, name in spans]},
        {"text": text, "answer": "accept", "spans": [{"start": a, "end": b, "label": name} for a, b, name in spans]},
        {"data": {"text": text}, "annotations": [{"result": results}]},
    ):
        task, batch = task_and_batch(splits_of([export]))
        assert as_set(task.answer(task.true_doc(batch.examples[0].doc))) == set(spans)
    by_words = task.encode([Doc.from_words(text.split())])
    assert by_words[0].ids == batch.examples[0].ids


# Whole runs, of a spans task and a classification task that joins it.


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("spans"), random.Random(0)
    val = [record(rng, number) for number in range(12)]
    val.append(marked(f"a {HOSTILE} new oslo", (f"{HOSTILE} new", HOSTILE), ("new oslo", "NAME")) | {"colour": "red"})
    keys = {"kind": "spans", "max_length": 16, "val": str(corpus.write_rows(folder / "val.jsonl", val))}
    keys["train"] = str(corpus.write_rows(folder / "train.jsonl", [record(rng, number) for number in range(42)]))
    joined = {"kind": "classification", "joins": "marks", "label": "colour", "truncate": False}
    corpus.write_tasks(folder / "joined.yaml", {"marks": keys, "colour": joined})
    return folder


@pytest.fixture(scope="module")
def run(lockstep, files):
    options = ("trainer.max_steps=100", "optim.lr=1e-2", "optim.head_lr_factor=3", "model.dropout=0")
    return lockstep.train(f"task={files / 'joined.yaml'}", *options)


@pytest.fixture(scope="module")
def val(files):
    return [json.loads(line) for line in (files / "val.jsonl").read_text().splitlines()]


@pytest.mark.addon("predict", "analysis")
def test_the_score_is_an_independent_count_over_what_predict_gives(lockstep, run, files, val, tmp_path):
    output = tmp_path / "found.parquet"
    lockstep.run("predict", f"input={files / 'val.jsonl'}", f"output={output}", run_dir=run.dir)
    found = [as_set(entities) for entities in pq.read_table(output)["marks.entities"].to_pylist()]
    true = [set(map(tuple, row["label"])) for row in val]
    right = sum(len(one & other) for one, other in zip(found, true, strict=True))
    f1 = 2 * right / sum(map(len, found + true))
    low, high = run.metrics["intervals"]["val"]["marks"]["f1"]
    assert 0.8 < f1 < 1 and run.metrics["val"]["marks"]["f1"] == pytest.approx(f1, abs=1e-12) and low < f1 <= high

    model, text = package.load(run.dir), val[0]["text"]
    (result,), (empty,) = model.predict("marks", [text]), model.predict("marks", [" "])
    (surest,) = model.predict("marks", [text], min_score=max(result["score"]))
    assert len(surest["entities"]) == len(surest["prediction"]) == 1 < len(result["entities"]) and not empty["entities"]


@pytest.mark.addon("report")
def test_the_report_draws_overlapping_spans_and_text_stays_text(run):
    page = (run.dir / "report.html").read_text()
    assert "<script" not in page and '<b class="wrong">&lt;script&gt;alert(1)' in page
    assert re.search(r'<span class="stack">new(<b class="wrong">(NAME)?</b>){2}</span>', page)


@pytest.mark.addon("analysis")
def test_a_quote_is_cut_between_words_around_the_mistake(splits_of):
    task, _ = task_and_batch(splits_of([marked("a cat", ("cat", "A"))]))
    text = "walking " * 30 + "oslo" + " walking" * 30
    truth = [{"start": 240, "end": 244, "label": "A"}]
    quote = task.explainer().quote(Doc((text,)), truth, [])
    assert "".join(piece.text for piece in quote.true) == "… " + "walking " * 9 + "oslo" + " walking" * 9 + " …"
    assert [(piece.text, piece.bars[0].label) for piece in quote.true if piece.bars] == [("oslo", "A")]


@pytest.mark.addon("analysis")
def test_suspects_name_the_spans_that_differ(splits_of):
    right = marked("see new oslo", ("new oslo", "A"), ("oslo", "B"))
    splits = splits_of([right, marked(right["text"], ("new oslo", "A")), marked(right["text"], ("see", "B"))])
    task, batch = task_and_batch(splits)
    first, explainer = Batch(batch.examples[:1]), task.explainer()
    logits = learnt_logits(task, first)
    (predicted,), doc = task.decode(logits, first), batch.examples[1].doc
    scored = ScoredBatch(task, batch, logits.repeat(3, 1))
    assert [each > 0.5 for each in explainer.suspicions(scored, scored.logits, range(3))] == [False, True, True]
    truth, prediction = task.answer(task.true_doc(doc)), task.answer(predicted)
    assert explainer.in_words(doc, truth, prediction) == ("", "oslo [B]")
    assert explainer.confusions(truth, prediction) == [("A", "A"), ("(none)", "B")]


@pytest.mark.onnx
@pytest.mark.addon("export", "predict")
def test_an_onnx_export_gives_the_same_entities(lockstep, run, val, tmp_path):
    lockstep.run("export", f"output={tmp_path / 'onnx'}", "format=onnx", run_dir=run.dir)
    texts = [row["text"] for row in val]
    ours, exported = (package.load(folder).predict("marks", texts) for folder in (run.dir, tmp_path / "onnx"))
    for one, other in zip(ours, exported, strict=True):
        assert one["prediction"] == other["prediction"] and one["score"] == pytest.approx(other["score"], abs=1e-4)


@pytest.mark.serve
@pytest.mark.addon("serve")
def test_serve_gives_the_same_entities(lockstep, run, val):
    body = {"inputs": [val[0]["text"], val[-1]["text"], ""], "min_score": 0.5}
    with serving(lockstep, run) as port:
        status, answer = ask(port, body)
    assert status == 200 and answer[0]["marks"]["entities"]
    assert answer == approximately(package.load(run.dir).predict_all(**body))


@pytest.mark.addon("update", "predict")
def test_an_update_adds_a_type_and_keeps_the_old_ones(lockstep, run, val, tmp_path):
    rows = [marked(row["text"], (row["colour"], "COLOUR")) for row in val[:12]]
    task = {"kind": "spans", "max_length": 16, "train": str(corpus.write_rows(tmp_path / "new.jsonl", rows))}
    options = ("keep_tasks=true", "trainer.max_steps=60", "model.dropout=0")
    later = lockstep.train(
        f"task={corpus.write_tasks(tmp_path / 'new.yaml', {'marks': task})}", f"init_from={run.dir}", *options
    )
    found = package.load(later.dir).predict("marks", [row["text"] for row in rows])
    for labelled in (rows, val[:12]):
        true = [set(map(tuple, row["label"])) for row in labelled]
        right = sum(len(as_set(result["entities"]) & spans) for result, spans in zip(found, true, strict=True))
        assert right > 0.8 * sum(map(len, true))
