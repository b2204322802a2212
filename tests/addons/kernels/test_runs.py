"""Whole runs on the fused kernels, in Triton's interpreter, against runs on torch's."""

import json
import re

import pytest
import torch

import lockstep as package
from lockstep.storage.checkpoints import LAST, load_checkpoint
from tests.support import search
from tests.support.commands import gap
from tests.support.own_trainer import data_of, trainer_of
from tests.support.plugins import PROBE
from tests.support.results import approximately

pytestmark = pytest.mark.kernels

RUN = ("mixing=round_robin", "checkpoint.select=last", "optim.eps=1e-4", "optim.head_lr_factor=3")
RUN += ("trainer.limit_val_batches=1", "trainer.log_every_n_steps=1")
FUSED = ("model.kernels=fused", "callbacks.guard._target_=tests.addons.kernels.faults.NoTorchLayers")
TWO_RANKS = "trainer.devices=2"
LIMIT = 2e-5


def logged_losses(run):
    rows = load_checkpoint(run.dir / LAST)["history"]
    return [{key: value for key, value in row.items() if key.endswith("/loss")} for row in rows]


def assert_same(run, reference):
    assert gap(run.weights, reference.weights) < LIMIT
    assert logged_losses(run) == approximately(logged_losses(reference), 1e-4)


class Shrinks(package.Feature):
    def loss(self, forward):
        return forward.network.encoder.model.encoder.layer[1].output.dense.weight.square().sum() * forward.examples


@pytest.fixture(scope="module")
def pair(lockstep):
    """One of them has a loss weight, which the clipping must follow. The other's head shares the embeddings."""
    return (lockstep.tasks("pair", "cloze"), *RUN, "trainer.max_steps=4")


@pytest.fixture(scope="module")
def on_torch(lockstep, pair):
    return lockstep.train(*pair)


def test_every_kind_on_two_ranks(lockstep):
    options = (*RUN, "trainer.max_steps=8", "data.batch_size=5")
    assert_same(lockstep.train(*options, *FUSED, TWO_RANKS), lockstep.train(*options))


@pytest.mark.addon("search")
def test_a_loss_over_the_whole_batch_and_lists_that_are_over_the_budget(lockstep):
    options = (search.write(lockstep.home), *RUN, "trainer.max_steps=3", "data.batch_size=2")
    options += ("trainer.limit_val_batches=0",)
    assert_same(lockstep.train(*options, *FUSED, "data.micro_batch_tokens=40"), lockstep.train(*options))


def test_exact_gives_the_same_bits_on_one_rank_and_on_two(lockstep, pair, on_torch):
    one, two = (lockstep.train(*pair, *FUSED, "exact=3", f"trainer.devices={devices}") for devices in (1, 2))
    assert gap(one.weights, two.weights) == 0 and logged_losses(one) == logged_losses(two)
    assert_same(one, on_torch)


def test_a_run_resumes_on_the_other_kind_of_kernel_and_back(lockstep, pair, on_torch):
    first = lockstep.train(*pair, PROBE, ok=False, PROBE="SIGTERM 0 0")
    second = lockstep.train(*pair, PROBE, *FUSED, run_dir=first.dir, ok=False, PROBE="SIGTERM 2 0")
    saved = load_checkpoint(first.dir / LAST)["optimizer_states"][0]
    last = lockstep.train(*pair, PROBE, run_dir=first.dir)
    assert "Resuming after step 1" in second.output and "Resuming after step 3" in last.output
    assert_same(last, on_torch)
    found, wanted = (load_checkpoint(run.dir / LAST)["optimizer_states"][0] for run in (last, on_torch))
    assert saved["state"].keys() == wanted["state"].keys() and found["param_groups"] == wanted["param_groups"]
    torch.testing.assert_close(found["state"], wanted["state"], atol=1e-6, rtol=0)


@pytest.mark.addon("distil", "update")
def test_kept_tasks_a_teacher_frozen_layers_micro_batches_and_weight_averaging(lockstep, on_torch):
    options = (lockstep.tasks("pair"), *RUN, "trainer.max_steps=3", "trainer.val_check_interval=2", "model.freeze=0")
    options += (f"init_from={on_torch.dir}", f"teacher={on_torch.dir}", "keep_tasks=true", "protection.rehearse=false")
    options += ("callbacks.mean._target_=lightning.pytorch.callbacks.EMAWeightAveraging", "callbacks.mean.decay=0.5")
    options += ("optim.lr=1e-2",)
    assert_same(lockstep.train(*options, *FUSED, "data.micro_batch_size=4"), lockstep.train(*options))


def test_a_kernel_that_is_broken_on_one_rank_fails_the_trial_and_the_run_goes_on(lockstep, pair, on_torch):
    broken = "callbacks.fault._target_=tests.addons.kernels.faults.BreaksAKernel"
    run = lockstep.train(*pair, "model.kernels=auto", broken, TWO_RANKS)
    (line,) = [line for line in run.output.splitlines() if "fused" in line]
    assert "on rank 1, they failed their trial (on short texts, the gradient of" in line
    assert "with grouped attention" in line
    assert_same(run, on_torch)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("freeze", [False, True])
def test_a_users_trainer_that_clips_by_value_and_a_feature_whose_loss_reads_the_weights(home, tmp_path, freeze):
    results = []
    for kernels in ("fused", "torch"):
        data = data_of(home, "colour", features=[Shrinks()])
        model = package.MultiTaskModule(data, 1e-3, kernels=kernels, freeze=freeze, optimizer_args={"eps": 1e-4})
        clipping = {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": "value"}
        trainer = trainer_of(tmp_path, precision="32-true", max_steps=2, limit_val_batches=1, **clipping)
        trainer.fit(model, datamodule=data)
        assert model.network.encoder.runner is None
        results.append((model.whole_weights(), trainer.validate(model, datamodule=data, verbose=False)))
    (weights, scores), (torchs_weights, torchs_scores) = results
    assert gap(weights, torchs_weights) < LIMIT and scores == approximately(torchs_scores)


@pytest.mark.addon("evaluate", "predict")
def test_evaluate_and_predict(lockstep, on_torch, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join((lockstep.home / "pair.val.jsonl").read_text().splitlines(keepends=True)[:5]))
    saved, answers = (f"run_dir={on_torch.dir}", "trainer.accelerator=cpu"), []
    for kernels in ("fused", "torch"):
        output = tmp_path / f"{kernels}.jsonl"
        asked = (f"model.kernels={kernels}", "name=pair", f"input={rows}", f"output={output}")
        assert ("with fused kernels" in lockstep.run("predict", *saved, *asked).output) == (kernels == "fused")
        answers.append([json.loads(line) for line in output.read_text().splitlines()])
    assert len(answers[0]) == 5 and answers[0] == approximately(answers[1])
    scores = tmp_path / "scores.json"
    assert "with fused kernels" in lockstep.run("evaluate", *saved, FUSED[0], f"output={scores}").output
    assert json.loads(scores.read_text())["val"] == approximately(on_torch.metrics["val"], 1e-4)


@pytest.mark.addon("doctor")
def test_doctor_shows_which_kernels_will_run(lockstep):
    options = (*lockstep.defaults, lockstep.tasks("colour"), "model.kernels=auto", "data.batch_size=3")
    output = lockstep.run("doctor", *options).output
    assert re.search(r"ok +settings +32-true, packed, with fused kernels: losses within", output), output
