"""Lightning's own callbacks on the command line: each has its effect, or is refused by name."""

import csv
import math

import pytest
import torch

import lockstep as package
from lockstep.errors import InputError
from lockstep.storage.checkpoints import LAST, load_checkpoint
from tests.support.commands import EXACT, gap
from tests.support.plugins import PROBE
from tests.support.reference import plain_loop


def callback(kind, name="stock", **arguments):
    words = {"_target_": f"lightning.pytorch.callbacks.{kind}", **arguments}
    return [f"callbacks.{name}.{key}={value}" for key, value in words.items()]


def logged(run, key):
    with (run.dir / "csv" / "metrics.csv").open() as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row[key]}


def network_weights(path):
    return {name.removeprefix("network."): value for name, value in load_checkpoint(path)["state_dict"].items()}


@pytest.fixture
def pair(lockstep):
    return (lockstep.tasks("colour", "pair"), *EXACT)  # six steps to an epoch


def test_early_stopping_ends_the_run_on_two_ranks(lockstep, pair):
    stopping = callback("EarlyStopping", monitor="val/pair/loss", patience=2, min_delta=9)
    run = lockstep.train(*pair, *stopping, "trainer.check_val_every_n_epoch=1", "trainer.devices=2")
    assert sum(run.audit["steps"].values()) == 18 and "Stopping early at step 18" in run.output


def test_the_monitor_logs_the_real_rate_and_model_checkpoint_keeps_the_best(lockstep, pair):
    options = [*callback("LearningRateMonitor", "rates", logging_interval="step"), "trainer.log_every_n_steps=1"]
    options += callback("ModelCheckpoint", "best", monitor="val/score", mode="max")
    run = lockstep.train(*pair, *options, "trainer.max_steps=20", "trainer.val_check_interval=4", "trainer.devices=2")
    rates = [1e-3 * min((step + 1) / 2, (20 - step) / 18) for step in range(20)]
    assert list(logged(run, "lr-AdamW/pretrained").values()) == pytest.approx(rates)
    assert list(logged(run, "lr-AdamW/new").values()) == pytest.approx([30 * rate for rate in rates])
    assert list(logged(run, "lr").values()) == pytest.approx(rates)
    (file,), scores = (run.dir / "checkpoints" / "best").iterdir(), logged(run, "val/score")
    assert load_checkpoint(file)["global_step"] == max(scores, key=scores.get)
    assert package.MultiTaskModule.load_from_checkpoint(file).network.tasks.keys() == {"colour", "pair"}


def test_ema_saves_the_average_that_it_validated_also_across_a_signal_during_validation(lockstep, pair):
    options = (*pair, "trainer.max_steps=12", "trainer.val_check_interval=4", "checkpoint.select=best", PROBE)
    history = []
    plain_loop(lockstep.job(*options), lockstep.settings(*options), after_step=history.append)
    options += (*callback("EMAWeightAveraging", decay=0.5),)
    first = lockstep.train(*options, ok=False, PROBE="term-in-validation 4 0")
    run = lockstep.train(*options, run_dir=first.dir)

    averages = [history[0]]
    for weights in history[1:]:
        averages.append({name: (averages[-1][name] + weights[name]) / 2 for name in weights})
    step = run.metrics["step"]
    assert gap(run.weights, averages[step - 1]) < 1e-9 and gap(run.weights, history[step - 1]) > 1e-5
    assert gap(network_weights(run.dir / LAST), averages[-1]) < 1e-9
    assert run.metrics["val"]["pair"]["loss"] == pytest.approx(logged(run, "val/pair/loss")[step], abs=1e-9)


def test_swa_saves_the_mean_of_the_epochs_first_weights_also_after_a_resume(lockstep, pair):
    options = [*pair, "trainer.max_epochs=4", *callback("StochasticWeightAveraging", swa_lrs=1e-3, swa_epoch_start=2)]
    each_epoch = callback("ModelCheckpoint", "epochs", save_top_k=-1, every_n_train_steps=6)
    run = lockstep.train(*options, *each_epoch)
    starts = [network_weights(next(run.dir.glob(f"checkpoints/epochs/*step={step}.ckpt"))) for step in (6, 12, 18)]
    assert gap(run.weights, {name: sum(each[name] for each in starts) / 3 for name in starts[0]}) < 1e-12
    assert "Warning" not in run.output
    first = lockstep.train(*options, PROBE, ok=False, PROBE="SIGTERM 13 0")
    assert gap(lockstep.train(*options, PROBE, run_dir=first.dir).weights, run.weights) < 1e-12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (callback("StochasticWeightAveraging", swa_lrs=0.1), "StochasticWeightAveraging .*checkpoint.select=last"),
        (callback("EarlyStopping", monitor="val_loss"), "EarlyStopping cannot be used: nothing logs 'val_loss'"),
        ([*callback("EarlyStopping", monitor="val/score"), "trainer.limit_val_batches=0"], "does not validate"),
        (callback("ModelCheckpoint", save_on_exception=True), "save_on_exception hangs"),
        (callback("BatchSizeFinder"), "BatchSizeFinder cannot be used"),
        (["callbacks.odd._target_=builtins.dict"], "callbacks.odd: builtins.dict is not a Lightning Callback"),
        (["optim.lrr=1"], "optim.lrr is not a setting.*Did you mean 'lr'"),
        (["optim._target_=torch.optim.SGD", "optim.betas=[0.9,0.9]"], "optim.betas is not a setting.* of SGD"),
        (["optim._target_=torch.optim.LBFGS", "optim.weight_decay=0"], "LBFGS cannot be used"),
        (["optim._target_=torch.nn.Linear"], "not a subclass of torch.optim.Optimizer"),
        (["optim._target_=torch.optim.Rprop"], "Rprop has no weight decay"),
        (["optim.schedule=cosin"], "Did you mean 'cosine'"),
        (["optim.schedule=torch.optim.lr_scheduler.StepLR"], r"must be a function \(step, steps\)"),
    ],
)
def test_a_callback_or_optimizer_that_cannot_work_is_refused_by_name(lockstep, overrides, message):
    with pytest.raises(InputError, match=message):
        lockstep.job(lockstep.tasks("pair"), *overrides)


SGD = ("optim._target_=torch.optim.SGD", "optim.momentum=0.9", "optim.nesterov=true", "optim.schedule=cosine")
SGD += ("optim.lr=0.1", "trainer.max_steps=12", PROBE)


def sgd_by_hand(lockstep, options):
    return plain_loop(
        lockstep.job(*options),
        lockstep.settings(*options),
        lambda groups: torch.optim.SGD(groups, momentum=0.9, nesterov=True),
        lambda done: math.cos(math.pi * done / 2) ** 2,
    )


def test_sgd_with_a_cosine_schedule_matches_a_plain_loop_and_resumes_exactly(lockstep, pair):
    options = (*pair, *SGD, "trainer.devices=2", "data.micro_batch_size=2")
    first = lockstep.train(*options, ok=False, PROBE="SIGTERM 4 1")
    resumed = lockstep.train(*options, run_dir=first.dir)
    assert gap(resumed.weights, lockstep.train(*options).weights) == 0
    assert gap(resumed.weights, sgd_by_hand(lockstep, options)) < 1e-9


@pytest.mark.deepspeed
def test_another_optimizers_state_moves_between_zero_stages_and_one_process(lockstep, pair):
    options = (*pair, *SGD, "trainer.precision=32-true")
    zero = (*options, "strategy=deepspeed", "trainer.devices=2")
    first = lockstep.train(*zero, "strategy.stage=3", ok=False, PROBE="SIGTERM 2 0")
    lockstep.train(
        *zero, *callback("ModelCheckpoint", every_n_train_steps=5), run_dir=first.dir, ok=False, PROBE="SIGTERM 7 0"
    )
    (stock_file,) = (first.dir / "checkpoints" / "stock").iterdir()
    reference = sgd_by_hand(lockstep, options)
    assert gap(lockstep.train(*options, run_dir=first.dir).weights, reference) < 1e-5
    assert gap(lockstep.train(*options, f"ckpt_path={stock_file}").weights, reference) < 1e-5
    refused = lockstep.train(
        *pair, "trainer.precision=32", "strategy=deepspeed", "optim._target_=torch.optim.Adafactor", ok=False
    )
    assert "Adafactor needs whole tensors" in refused.output
