"""Embedding and ranking keep the promise: the loss is over the global batch, on any layout."""

import re

import pytest

from tests.support import corpus, search
from tests.support.commands import gap

# Batches of 8 leave one row for the last of a pass, so two of three ranks get none.
RUN = ("checkpoint.select=last", "mixing=round_robin", "trainer.max_steps=21", "data.batch_size=8", "model.dropout=0.1")
FLOAT64 = "trainer.precision=64-true"
LAYOUTS = {
    "cached, and a list over the budget": ["data.micro_batch_tokens=24", "model.gradient_checkpointing=true"],
    "2 ranks, cached, padded": ["trainer.devices=2", "data.micro_batch_size=3", "model.packed=false"],
    "3 ranks": ["trainer.devices=3"],
    "exact": ["exact=3"],
}


@pytest.fixture(scope="module")
def tasks(home):
    """Also judgements by id, labelled and scored pairs, and two targets, of which a row may lack one."""
    pairs = [
        row | {"query-id": i, "corpus-id": i, "match": i % 2, "score": i % 5 / 4, "size": i % 3 or None}
        for i, row in enumerate(search.rows("search", "train"))
    ]
    unseen = [f"{row['p']} lima" for row in search.rows("search", "val")]
    texts = [{"id": i, "text": text} for i, text in enumerate([row["p"] for row in pairs] + unseen)]
    file, lookup = (str(corpus.write_rows(home / f"{n}.jsonl", r)) for n, r in (("pairs", pairs), ("texts", texts)))
    by_id = {"text": ["query-id", "corpus-id"], "label": "match", "queries": lookup, "corpus": lookup}
    more = {
        "by_id": {"kind": "embedding", **by_id},
        "labelled": {"kind": "embedding", "text": ["q", "p"], "label": "match"},
        "scored": {"kind": "embedding", "text": ["q", "p"], "label": "score"},
        "targets": {"kind": "regression", "text": "q", "label": ["score", "size"]},
    }
    others = str(corpus.write_rows(home / "others.jsonl", [row | {"q": f"{row['q']} lima"} for row in pairs]))
    asked = str(corpus.write_rows(home / "asked.jsonl", [row | {"query-id": 17 + row["query-id"]} for row in pairs]))
    more = {name: task | {"train": file, "val": asked if name == "by_id" else others} for name, task in more.items()}
    return f"task=[{search.write(home).removeprefix('task=')},{corpus.write_tasks(home / 'more.yaml', more)}]"


@pytest.fixture(scope="module")
def alone(lockstep, tasks):
    return lockstep.train(tasks, *RUN, FLOAT64)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_dropout_the_weights_and_scores_are_the_same(lockstep, tasks, alone, layout):
    run = lockstep.train(tasks, *RUN, FLOAT64, *LAYOUTS[layout])
    assert gap(run.weights, alone.weights) < 1e-9
    for name in alone.metrics["val"]:
        assert run.metrics["val"][name] == pytest.approx(alone.metrics["val"][name], abs=1e-9)


def test_exact_gives_the_same_bits(lockstep, tasks):
    options = (tasks, *RUN, "exact=3", "data.micro_batch_tokens=50", "trainer.precision=bf16-mixed")
    one, two = (lockstep.train(*options, f"trainer.devices={devices}") for devices in (1, 2))
    assert re.findall("SHA-256.*", one.output) == re.findall("SHA-256.*", two.output) != []
    assert one.metrics == two.metrics


@pytest.mark.deepspeed
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_matches_to_rounding(lockstep, tasks, alone, stage):
    zero = ("strategy=deepspeed", f"strategy.stage={stage}", "trainer.devices=2", "data.micro_batch_tokens=70")
    assert gap(lockstep.train(tasks, *RUN, *zero).weights, alone.weights) < 1e-4


def test_doctor_finds_no_fault(lockstep, tasks):
    output = lockstep.run("doctor", *lockstep.defaults, tasks).output
    assert "No faults." in output
    assert "tokens 1: [CLS] the red cat [SEP]" in output
