"""Ranks that are not forked: each launcher starts new interpreters, which end on the weights of one process."""

import sys
from pathlib import Path

import pytest

from lockstep.distributed.ports import reserved_port
from tests.support import corpus
from tests.support.commands import EXACT, gap
from tests.support.plugins import PROBE

RUN = (*EXACT, "mixing=round_robin", "trainer.max_steps=18", "optim.head_lr_factor=2", PROBE)
SPLIT = ("data.num_workers=1", "data.micro_batch_size=2")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "-m"]


@pytest.fixture(scope="module")
def options(lockstep):
    return (lockstep.tasks(*corpus.TEMPLATE_TASKS), *RUN)


@pytest.fixture(scope="module")
def alone(lockstep, options):
    return lockstep.train(*options)


def free_port():
    with reserved_port() as port:
        return port


def assert_like(run, alone, within):
    assert len(run.audit["ranks"]) == 2 and run.output.count("Scores of the saved model") == 1
    assert gap(run.weights, alone.weights) < within
    for name, scores in alone.metrics["val"].items():
        assert run.metrics["val"][name]["loss"] == pytest.approx(scores["loss"], abs=within)


@pytest.mark.parametrize(
    ("overrides", "launcher"),
    [(["trainer.devices=2", "trainer.strategy=ddp_spawn"], ["-m"]), ([], TORCHRUN)],
    ids=["ddp_spawn", "torchrun"],
)
def test_spawned_ranks_with_loader_workers(lockstep, options, alone, overrides, launcher):
    run = lockstep.train(*options, *SPLIT, *overrides, launcher=launcher)
    assert_like(run, alone, 1e-9)
    assert "Warning" not in run.output


@pytest.mark.deepspeed
def test_deepspeeds_launcher_adds_a_local_rank_flag(lockstep, options, alone):
    launcher = [
        str(Path(sys.executable).with_name("deepspeed")),
        "--num_gpus=2",
        f"--master_port={free_port()}",
        "--module",
    ]
    zero = ("strategy=deepspeed", "trainer.precision=32-true")
    assert_like(lockstep.train(*options, *zero, launcher=launcher, DS_ACCELERATOR="cpu"), alone, 1e-4)


def test_the_flag_that_torchs_older_launcher_adds_is_accepted(lockstep, options, alone):
    assert gap(lockstep.train("--local-rank=0", *options).weights, alone.weights) == 0
