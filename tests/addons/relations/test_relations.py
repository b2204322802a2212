"""`kind: relations`: its loss, what it can find, and that the rest of Lockstep works with it."""

import csv
import json
import math
import random
import re
from itertools import permutations

import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import logsigmoid

import lockstep as package
from lockstep.data.cache import Cache
from lockstep.data.checks import inspect_data
from lockstep.data.prepare import Preparer
from lockstep.errors import InputError
from lockstep.tasks.batch import Batch
from lockstep.tasks.kinds import build_on_joined_tasks
from lockstep.tasks.labels import Decisions
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer
from tests.addons.relations.rows import linked, record
from tests.support import corpus, encoders
from tests.support.logits import learnt_logits, random_logits, task_and_batch
from tests.support.results import approximately
from tests.support.serving import ask, serving

HOSTILE = "<script>alert(1)</script>"


def true_links(row):
    spans = {each["id"]: (each["start_offset"], each["end_offset"], each["label"]) for each in row["entities"]}
    return {(spans[link["from_id"]], spans[link["to_id"]], link["type"]) for link in row["relations"]}


def as_span(entity):
    return entity["start"], entity["end"], entity["label"]


def as_set(relations):
    return {(as_span(link["head"]), as_span(link["tail"]), link["label"]) for link in relations}


def f1_of(found, rows):
    found, true = list(map(as_set, found)), list(map(true_links, rows))
    return 2 * sum(len(one & other) for one, other in zip(found, true, strict=True)) / sum(map(len, found + true))


@pytest.fixture
def splits_of(tmp_path):
    """The sets of a task called `t`, with no model. `host` has the keys of a task for it to join."""

    def splits(records, length=48, host=None, **keys):
        corpus.write_rows(tmp_path / "a.jsonl", records)
        preparer, tokenizer = Preparer(tmp_path, Cache(tmp_path / "cache"), 0), Tokenizer(encoders.tokenizer("bert"))
        specs = {"t": {"kind": "relations", **keys}}
        if host:
            specs = {"host": host, "t": specs["t"] | {"joins": "host"}}
        tasks = {
            name: preparer.task(name, TaskSpec(train="a.jsonl", **own), tokenizer, Decisions(length))
            for name, own in specs.items()
        }
        build_on_joined_tasks(tasks)
        return preparer.splits(tasks)

    return splits


def plain_features(words, entities, head, tail):
    """A pair's arrangement and context. `words` are [words, first or last token, outputs]."""
    earlier, later = sorted([head, tail])
    between = [name for first, last, name in entities if earlier[1] < first and last < later[0]]
    distance = later[0] - min(head[1], tail[1]) - 1
    classes = (
        (sum(distance > most for most in (-1, 0, 1, 2, 3, 5, 8, 12, 20, 32)), 11),
        (min(len(between), 3), 4),
        ((head[2] in between) + 2 * (tail[2] in between), 4),
    )
    arrangement = [torch.eye(2 * size)[value + size * (head[:2] < tail[:2])] for value, size in classes]
    context = words[earlier[1] + 1 : later[0], 0, :32]
    return torch.cat([*arrangement, context.amax(0) if len(context) else torch.zeros(32)])


def plain_loss(words, entities, links, labels):
    """One window's loss, a pair and a label at a time."""
    total, vectors = 0.0, [(words[first, 0] + words[last, 1]) / 2 for first, last, _ in entities]
    for head, tail in permutations(range(len(entities)), 2):
        features = plain_features(words, entities, entities[head], entities[tail])
        for number, label in enumerate(labels):
            as_head = vectors[head][96:].view(2, len(labels), -1)[0, number]
            as_tail = vectors[tail][96:].view(2, len(labels), -1)[1, number]
            logit = as_head @ torch.cat([vectors[tail][64:96], features])
            logit = (logit + as_tail @ torch.cat([vectors[head][32:64], features])) / math.sqrt(32)
            total -= logsigmoid(logit if (head, tail, label) in links else -logit)
    return total


@pytest.mark.parametrize("few", [2, 16], ids=["windows apart", "padded together"])
def test_the_loss_is_that_of_a_plain_loop_over_pairs(splits_of, monkeypatch, few):
    monkeypatch.setattr("lockstep.addons.relations.pairs.FEW", few)
    crowded = [(0, 1, "A"), (1, 1, "B"), (1, 1, "A"), (2, 2, "A"), (6, 7, "B"), (9, 9, "C"), (23, 23, "A")]
    cases = [
        ("cats " * 24, crowded, [(0, 6, "x"), (0, 6, "y"), (4, 1, "x")], 2),
        ("a dog", [(1, 1, "A")], [], 1),
        ("the walking dog", [(0, 0, "A"), (2, 2, "B")], [], 0.5),
    ]
    rows = [linked(text, entities, *links) | {"w": weight} for text, entities, links, weight in cases]
    task, batch = task_and_batch(splits_of(rows, length=64, weight="w", options={"constrained": False}))
    logits = random_logits(task, batch).requires_grad_()
    wanted = sum(
        weight * plain_loss(own.unflatten(0, (-1, 2)) / 3, entities, links, "xy")
        for (_, entities, links, weight), own in zip(cases, logits.split(batch.picks_per_example), strict=True)
    )
    found, wanted = ([loss, *torch.autograd.grad(loss, logits)] for loss in (task.loss(logits, batch), wanted))
    torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-12)


def test_it_finds_links_in_any_window_both_ways_and_of_several_types(splits_of):
    rng = random.Random(0)
    rows = [record(rng, number) for number in range(6)]
    rows.append(linked("new oslo", [(0, 1, "PLACE"), (1, 1, "NAME")], (0, 1, "of"), (0, 1, "near"), (1, 0, "of")))
    task, batch = task_and_batch(splits_of(rows, length=14))
    assert max(len(example.lengths) for example in batch.examples) > 2
    results = map(task.result, task.decode(learnt_logits(task, batch, steps=20), batch))
    for row, result in zip(rows, results, strict=True):
        assert as_set(result["relations"]) == true_links(row) and len(result["score"]) == len(row["relations"])
        assert all(
            row["text"][slice(*as_span(link["tail"])[:2])] == link["tail"]["text"] for link in result["relations"]
        )


def test_a_link_that_cannot_be_found_counts_as_missed_and_is_announced(splits_of, tmp_path, caplog):
    entities = [(0, 0, "A"), (1, 1, "A"), (22, 22, "A")]
    rows = [linked("red cat " + "the " * 20 + "oslo", entities, (0, 1, "x"), (0, 2, "x"))]
    corpus.write_rows(tmp_path / "b.jsonl", [linked("a dog", entities[:2], (0, 1, label)) for label in ("UNSEEN", "x")])
    splits = splits_of(rows, length=10, val="b.jsonl")
    task, batch = task_and_batch(splits)
    batch = Batch([*batch.examples, splits["val"]["t"].file[0]])
    f1 = task.metrics()["f1"]
    f1.update(*task.metric_inputs(learnt_logits(task, batch, steps=20), batch))
    assert float(f1.compute()) == 2 * 1 / (1 + 3)
    assert any("1 of 1 train rows have a link that no window holds" in each.finding for each in inspect_data(splits))
    assert "b.jsonl, line 1: the link 'UNSEEN' is not in t's training data. 1 of 2 links are unknown" in caplog.text


@pytest.mark.parametrize(("constrained", "wanted"), [(True, 1), (False, 6)])
def test_links_join_only_the_types_that_they_join_in_training(splits_of, constrained, wanted):
    rows = [linked("red cat oslo", [(0, 0, "A"), (1, 1, "B"), (2, 2, "C")], (0, 1, "x"))]
    task, batch = task_and_batch(splits_of(rows, options={"constrained": constrained}))
    everything = task.result(*task.decode(torch.ones(len(batch.picks), task.outputs).double(), batch))
    assert len(everything["relations"]) == wanted and true_links(rows[0]) <= as_set(everything["relations"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"host": {"kind": "classification", "label": "colour"}}, "t.joins: host finds no entities in raw text"),
        ({"host": {"kind": "spans"}, "options": {"overlap": 4}}, "t.options.overlap: it reads the tokens of host"),
        ({"options": {"threshold": 2}}, "t.options.threshold is 2; it should be less than 1"),
        ({"labels": ["near"]}, "line 1: the label 'of' is not in tasks.t.labels"),
        ({"class_weights": "balanced"}, "class_weights: the kind relations does not use it"),
    ],
)
def test_a_key_that_cannot_work_is_refused_by_name(splits_of, keys, message):
    with pytest.raises(InputError, match=message):
        splits_of([record(random.Random(0), number) for number in range(3)], **keys)


@pytest.mark.parametrize("kind", ["spans", "tagging"])
def test_a_host_that_reads_other_entities_is_announced(splits_of, kind):
    row = linked("red cat", [(0, 0, "A"), (1, 1, "B")], (0, 1, "x")) | {"other": [[0, 3, "A"]]}
    (doubt,) = splits_of([row], host={"kind": kind, "label": "other"})["train"]["t"].task.doubts()
    assert "the type 'B', which host cannot find" in doubt.finding


# Whole runs. `links` joins a spans task, `tag_links` a tagging task, and `given` none.


@pytest.fixture(scope="module")
def val():
    rng = random.Random(1)
    far = linked("red " + "the " * 20 + "cat", [(0, 0, "COLOUR"), (21, 21, "ANIMAL")], (0, 1, "of"))
    hostile = linked(f"red {HOSTILE}", [(0, 0, "COLOUR"), (1, 1, HOSTILE)], (0, 1, HOSTILE))
    unusual = linked("the walk near new oslo", [(1, 1, "ANIMAL"), (2, 4, "PLACE")], (0, 1, "near"))
    return [record(rng, number) for number in range(12)] + [row | {"colour": "red"} for row in (far, hostile, unusual)]


@pytest.fixture(scope="module")
def files(tmp_path_factory, val):
    folder, rng = tmp_path_factory.mktemp("relations"), random.Random(0)
    keys = {"max_length": 16, "val": str(corpus.write_rows(folder / "val.jsonl", val))}
    keys["train"] = str(corpus.write_rows(folder / "train.jsonl", [record(rng, number) for number in range(42)]))
    joined = {"marks": {"kind": "spans", **keys}, "links": {"kind": "relations", "joins": "marks"}}
    others = {
        "colour": {"kind": "classification", "joins": "marks", "label": "colour", "truncate": False},
        "tags": {"kind": "tagging", **keys},
        "tag_links": {"kind": "relations", "joins": "tags"},
        "given": {"kind": "relations", **keys},
    }
    corpus.write_tasks(folder / "joined.yaml", joined)
    corpus.write_tasks(folder / "all.yaml", joined | others)
    return folder


LEARNING = ("optim.lr=1e-2", "optim.head_lr_factor=3", "model.dropout=0")


@pytest.fixture(scope="module")
def run(lockstep, files):
    return lockstep.train(f"task={files / 'all.yaml'}", "trainer.max_steps=210", *LEARNING)


@pytest.mark.addon("predict", "analysis")
def test_each_score_is_an_independent_count_over_what_predict_gives(lockstep, run, files, val, tmp_path):
    lockstep.run("predict", f"input={files / 'val.jsonl'}", f"output={tmp_path / 'found.parquet'}", run_dir=run.dir)
    found, scores = pq.read_table(tmp_path / "found.parquet").to_pydict(), run.metrics["val"]
    for name in ("links", "tag_links", "given"):
        f1, (low, high) = f1_of(found[f"{name}.relations"], val), run.metrics["intervals"]["val"][name]["f1"]
        assert 0.8 < f1 < 1 and scores[name]["f1"] == pytest.approx(f1, abs=1e-12) and low < f1 <= high
    for name, host in (("links", "marks"), ("tag_links", "tags")):
        for links, entities in zip(found[f"{name}.relations"], found[f"{host}.entities"], strict=True):
            assert all(link[end] in entities for link in links for end in ("head", "tail"))

    model = package.load(run.dir)  # without its host, a task links the entities that it is given
    task = model.network.tasks["links"]
    task.joined, task.spec = None, task.spec.model_copy(update={"joins": None})
    f1 = f1_of([result["relations"] for result in model.predict("links", val)], val)
    assert scores["links"]["f1_given"] == pytest.approx(f1, abs=1e-12) and f1 != scores["links"]["f1"]


@pytest.mark.addon("predict")
def test_one_pass_of_the_encoder_answers_all_tasks(run):
    model, passes = package.load(run.dir), []
    model.network.encoder.register_forward_hook(lambda *_: passes.append(1))
    (result,) = model.predict_all(["red cat near new oslo"])
    assert len(passes) == 1 and result.keys() == {"marks", "links", "colour", "tags", "tag_links"}
    assert [link["label"] for link in result["links"]["relations"]] == ["of", "near"]


@pytest.mark.addon("predict")
def test_the_forms_of_an_input_and_min_score(run):
    model, text = package.load(run.dir), "red cat near new oslo"
    (both,) = model.predict_all([text], tasks=["marks", "links"])
    entities = both["marks"]["entities"]
    given = model.predict("given", [(text, entities), {"text": text, "entities": list(map(as_span, entities))}])
    assert given[0] == approximately(given[1]) and given[0]["prediction"] == both["links"]["prediction"]
    assert [each["relations"] for each in model.predict("given", [(text, []), (" ", [])])] == [[], []]
    for wrong in (text, (text, "a second text"), (text, ["a candidate"])):
        with pytest.raises(InputError, match=r"Input 1: .*takes its text and its entities"):
            model.predict("given", [wrong])
    with pytest.raises(InputError, match=r"Input 1: .*outside"):
        model.predict("given", [(text, [[0, 99, "A"]])])

    (surest,) = model.predict("given", [(text, entities)], min_score=max(given[0]["score"]) - 1e-12)
    assert len(surest["relations"]) == len(surest["prediction"]) == len(surest["score"]) == 1
    lowest = min(each["score"] for each in entities)
    (fewer,) = model.predict_all([text], tasks=["marks", "links"], min_score=lowest + 1e-9)
    assert len(fewer["marks"]["entities"]) == 2 and len(fewer["links"]["relations"]) < 2
    assert all(
        link[end] in fewer["marks"]["entities"] for link in fewer["links"]["relations"] for end in ("head", "tail")
    )


@pytest.mark.addon("report")
def test_the_report_draws_links_and_text_stays_text(run):
    page = (run.dir / "report.html").read_text()
    links = [re.sub("<.*?>|&nbsp;", " ", each).split() for each in re.findall('<span class="link">(.*?)</span>', page)]
    escaped = "&lt;script&gt;alert(1)&lt;/script&gt;"
    assert "<script" not in page and ["red", "COLOUR", escaped, "→", escaped, escaped] in links
    assert ["red", "COLOUR", "of", "→", "cat", "ANIMAL"] in links


@pytest.mark.onnx
@pytest.mark.serve
@pytest.mark.addon("export", "serve")
def test_a_served_onnx_export_brings_the_host_and_gives_the_same_links(lockstep, run, val, tmp_path):
    export = lockstep.run("export", f"output={tmp_path / 'onnx'}", "format=onnx", "name=links", run_dir=run.dir)
    export.dir, texts = tmp_path / "onnx", [row["text"] for row in val]
    with serving(lockstep, export) as port:
        status, served = ask(port, {"inputs": texts})
    assert status == 200 and served[0].keys() == {"marks", "links"}
    for one, other in zip(package.load(run.dir).predict("links", texts), served, strict=True):
        assert one["prediction"] == other["links"]["prediction"]
        assert one["score"] == pytest.approx(other["links"]["score"], abs=1e-4)


@pytest.mark.addon("update", "predict")
def test_an_update_adds_a_type_of_link_and_keeps_the_old_ones(lockstep, run, val, tmp_path):
    rng = random.Random(2)
    rows = [record(rng, n) | {"relations": [{"from_id": 0, "to_id": 2, "type": "in"}]} for n in range(21)]
    tasks = {"marks": {"kind": "spans", "max_length": 16, "train": str(corpus.write_rows(tmp_path / "a.jsonl", rows))}}
    tasks["links"] = {"kind": "relations", "joins": "marks"}
    options = (f"init_from={run.dir}", "keep_tasks=true", "trainer.max_steps=45", "model.dropout=0")
    later = lockstep.train(f"task={corpus.write_tasks(tmp_path / 'new.yaml', tasks)}", *options)
    found = package.load(later.dir).predict_all([row["text"] for row in val[:12]])
    both = [row | {"relations": row["relations"] + rows[0]["relations"]} for row in val[:12]]
    assert f1_of([each["links"]["relations"] for each in found], both) > 0.9
    assert f1_of([each["tag_links"]["relations"] for each in found], val[:12]) > 0.9


@pytest.mark.addon("folds")
def test_folds_put_a_link_that_points_the_wrong_way_first(lockstep, files, tmp_path):
    rows = [json.loads(line) for line in (files / "train.jsonl").read_text().splitlines()]
    rows[4]["relations"][0] |= {"from_id": 1, "to_id": 0}
    options = (f"tasks.marks.train={corpus.write_rows(tmp_path / 'a.jsonl', rows)}", "tasks.marks.val=null")
    folds = lockstep.train(f"task={files / 'joined.yaml'}", *options, "folds=2", "trainer.max_steps=60", *LEARNING)
    with (folds.dir / "suspects.csv").open() as file:
        first = next(row for row in csv.DictReader(file) if row["task"] == "links")
    assert first["line"] == "5" and first["label"].endswith("[of] -> green") and "green [of]" in first["suggestion"]
    assert folds.metrics["val"]["links"]["examples"] == 42


def test_a_labels_name_is_found_by_its_number_and_by_pythons_spelling(splits_of):
    rows = [linked("red cat", [(0, 0, "A"), (1, 1, "B")], (0, 1, "True"))]
    task, batch = task_and_batch(splits_of(rows, labels=["false", "true"]))
    assert list(map(task.labels.name, ["True", "true", "0", "other"])) == ["true", "true", "false", "other"]
    assert [link.label for link in task.true_doc(batch.examples[0].doc).links] == ["true"]
