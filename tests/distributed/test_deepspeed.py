"""The real DeepSpeed engine, on CPU ranks."""

import socket
import sys
from pathlib import Path

import pytest
import torch

import lockstep as package
from tests.support.commands import gap
from tests.support.plugins import PROBE

pytestmark = pytest.mark.deepspeed

RUN = ("model.dropout=0", "mixing=round_robin", "trainer.max_steps=26", "trainer.val_check_interval=13", PROBE)
RUN += ("optim.head_lr_factor=2", "checkpoint.select=last")
ZERO = (*RUN, "strategy=deepspeed", "data.micro_batch_size=2")
ROUNDING = 1e-4  # float32's, through 26 steps of Adam; the weights move by over 1e-2


@pytest.fixture(scope="module")
def one_process(lockstep):
    return lockstep.train(*RUN)


def test_a_checkpoint_moves_between_strategies(lockstep, one_process):
    first = lockstep.train(*RUN, ok=False, PROBE="SIGTERM 4 0")
    lockstep.train(*ZERO, "trainer.devices=2", run_dir=first.dir, ok=False, PROBE="SIGTERM 18 0")
    assert gap(lockstep.train(*RUN, run_dir=first.dir).weights, one_process.weights) < ROUNDING


def test_resuming_with_dropout_is_bit_identical(lockstep):
    options = (
        *ZERO,
        lockstep.tasks("colour", "cloze"),
        "model.dropout=0.1",
        "trainer.max_steps=8",
        "trainer.devices=2",
    )
    first = lockstep.train(*options, ok=False, PROBE="SIGTERM 3 0")
    assert gap(lockstep.train(*options, run_dir=first.dir).weights, lockstep.train(*options).weights) == 0


class NoDrift(package.Feature):
    """Before the first update, the earlier model must give the network's own logits."""

    def start(self, module):
        self.module = module
        (self.kept,) = (feature for feature in module.features if type(feature).__name__ == "KeptTasks")

    def probes(self, task, inputs):
        return self.kept.probes(task, inputs)

    def loss(self, forward):
        assert next(forward.network.parameters()).dtype == torch.bfloat16
        if self.module.global_step == 0:
            print(f"The drift is {float(self.kept.loss(forward).detach())}.")


def test_in_16_bits_kept_tasks_are_compared_in_16_bits(lockstep, one_process):
    options = (lockstep.tasks("colour"), f"init_from={one_process.dir}", "keep_tasks=true", "trainer.max_steps=2")
    options += ("protection.rehearse=false", f"features.check._target_={__name__}.NoDrift", "model.dropout=0")
    run = lockstep.train(*options, "strategy=deepspeed", "trainer.precision=bf16-mixed")
    assert "The drift is 0.0." in run.output


@pytest.mark.parametrize("launcher", ["deepspeed", "torch.distributed.launch"])
def test_launchers_that_add_a_local_rank_flag(lockstep, one_process, launcher):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = f"--master_port={probe.getsockname()[1]}"
    words = {
        "deepspeed": [str(Path(sys.executable).with_name("deepspeed")), "--num_gpus=2", port, "--module"],
        "torch.distributed.launch": ["-m", launcher, "--nproc_per_node=2", port, "-m"],
    }
    run = lockstep.train(*(ZERO if launcher == "deepspeed" else RUN), launcher=words[launcher], DS_ACCELERATOR="cpu")
    assert len(run.audit["ranks"]) == 2
    assert gap(run.weights, one_process.weights) < ROUNDING
