"""Embedding and ranking keep the promise: the loss is over the global batch, on any layout."""

import re

import pytest

from tests.support import search
from tests.support.commands import gap

# Batches of 8 leave one row for the last of a pass, so two of three ranks get none.
RUN = ("checkpoint.select=last", "mixing=round_robin", "trainer.max_steps=12", "data.batch_size=8", "model.dropout=0.1")
FLOAT64 = "trainer.precision=64-true"
LAYOUTS = {
    "cached, and a list over the budget": ["data.micro_batch_tokens=24", "model.gradient_checkpointing=true"],
    "2 ranks, cached, padded": ["trainer.devices=2", "data.micro_batch_size=3", "model.packed=false"],
    "3 ranks": ["trainer.devices=3"],
    "exact": ["exact=3"],
}


@pytest.fixture(scope="module")
def tasks(home):
    return search.write(home)


@pytest.fixture(scope="module")
def alone(lockstep, tasks):
    return lockstep.train(tasks, *RUN, FLOAT64)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_dropout_the_weights_and_scores_are_the_same(lockstep, tasks, alone, layout):
    run = lockstep.train(tasks, *RUN, FLOAT64, *LAYOUTS[layout])
    assert gap(run.weights, alone.weights) < 1e-9
    for name in search.TASKS:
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
