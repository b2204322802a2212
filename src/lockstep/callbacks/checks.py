"""Refuse, by name, the `Trainer` options and callbacks that would break a guarantee or do nothing."""

from collections.abc import Iterator

from lightning.pytorch import Callback, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lockstep.callbacks.best_model import BestModel
from lockstep.datamodule import MultiTaskDataModule
from lockstep.distributed import lightning_internals
from lockstep.distributed.reducer import Reducer
from lockstep.errors import InputError, suggest
from lockstep.model.network import Network
from lockstep.scoring import task_of

PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")
REFUSED_CALLBACKS: dict[type[Callback], str] = {
    stock.GradientAccumulationScheduler: "a batch is already one optimizer step. Set micro_batch_size instead.",
    stock.BatchSizeFinder: "the batch size decides the result. To fit memory, set micro_batch_tokens instead.",
    stock.LearningRateFinder: "its trial steps use up the plan's first batches. Sweep optim.lr instead.",
    stock.OnExceptionCheckpoint: "saving hangs when only one rank has failed. Use SafeStop and Checkpointer.",
    stock.ModelPruning: "it renames the weights, so the saved model would not load.",
    stock.BaseFinetuning: "it adds parameter groups that the schedule does not know.",
}


def check_trainer(trainer: Trainer, data: MultiTaskDataModule, network: Network, reducer: Reducer) -> None:
    """Raise an `InputError` for the first problem."""
    for name, task in data.tasks.items():
        if name not in network.tasks or network.tasks[name].labels != task.labels:
            raise InputError(f"tasks.{name}: the model has no such task, or was built for other labels.")
    problems = [*_option_problems(trainer), *reducer.problems(data)]
    if trainer.state.fn in (None, "fit"):
        problems += _callback_problems(trainer, data)
        for name in data.plan().active:
            if not any(map(network.can_learn, data.groups[name])):
                remedy = "Set rehearse=False" if name in data.frozen else "Freeze fewer layers"
                problems.append(f"model.freeze leaves the task {name} nothing to train. {remedy}.")
    elif trainer.state.fn == "validate" and not data.splits["val"]:
        problems.append("No task has a `val` set.")
    if problems:
        raise InputError(problems[0])


def _option_problems(trainer: Trainer) -> Iterator[str]:
    strategy = trainer.strategy
    if trainer.accumulate_grad_batches != 1:
        yield "accumulate_grad_batches: a batch is already one optimizer step. Set micro_batch_size instead."
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        yield "overfit_batches: every step draws new rows. Train on a small file instead."
    if lightning_internals.validates_by_the_clock(trainer):
        yield "val_check_interval: each rank has its own clock, so a time would hang the job. Give a number of steps."
    if trainer.precision not in PRECISIONS:
        yield f"precision: {trainer.precision} would round the weights. {suggest('', PRECISIONS)}"
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
        yield f"strategy: {type(strategy).__name__} is not supported. Use ddp."
    if lightning_internals.has_ddp_hook(trainer):
        yield "ddp_comm_hook: Lockstep's reducer exchanges the gradients, in place of torch's DDP. Leave it out."


def _callback_problems(trainer: Trainer, data: MultiTaskDataModule) -> Iterator[str]:
    callbacks = lightning_internals.callbacks_of(trainer, Callback)
    validates = bool(data.splits["val"]) and trainer.limit_val_batches != 0
    for callback in callbacks:
        reasons = [reason for kind, reason in REFUSED_CALLBACKS.items() if isinstance(callback, kind)]
        if isinstance(callback, stock.ModelCheckpoint) and callback.save_on_exception:
            reasons.append("save_on_exception hangs when only one rank has failed.")
        if isinstance(callback, stock.ModelCheckpoint | stock.EarlyStopping) and callback.monitor:
            reasons += _monitor_problems(callback.monitor, callback.mode, callbacks, data, validates)
        if isinstance(callback, stock.StochasticWeightAveraging):
            reasons += _averaging_problems(callback, trainer, data, validates)
        yield from (f"{type(callback).__name__} cannot be used: {reason}" for reason in reasons)


def _monitor_problems(
    monitor: str, mode: str, callbacks: list[Callback], data: MultiTaskDataModule, validates: bool
) -> Iterator[str]:
    known = ["step", "epoch", *(f"train/{name}/loss" for name in data.tasks)]
    for name in data.splits["val"] if validates else ():
        known += ["val/score", *(f"val/{name}/{key}" for key in ("loss", *data.tasks[task_of(name)].metrics()))]
    # A callback of the user's own may log anything.
    all_known = all(type(callback).__module__.startswith(("lightning.", "lockstep.")) for callback in callbacks)
    if monitor.startswith("val") and not validates:
        yield f"it monitors {monitor!r}, and this run does not validate. Give a task a `val` set."
    elif monitor not in known and all_known:
        yield f"nothing logs {monitor!r}. {suggest(monitor, dict.fromkeys(known))}"
    elif monitor == "val/score" and mode != "max":
        yield "a higher val/score is better. Set its mode to max."


def _averaging_problems(
    callback: stock.StochasticWeightAveraging, trainer: Trainer, data: MultiTaskDataModule, validates: bool
) -> Iterator[str]:
    callbacks = lightning_internals.callbacks_of(trainer, Callback)
    epochs = trainer.max_epochs or 0
    if epochs < max(2, lightning_internals.swa_first_epoch(callback)):
        yield "it averages the weights at the starts of the last epochs. Set max_epochs to 2 or more, past its start."
    elif data.total_steps(trainer) <= (epochs - 1) * data.epoch_steps(trainer.limit_train_batches):
        yield "it sets the weights only after the last epoch, and max_steps ends the run before that."
    if any(isinstance(other, stock.EarlyStopping) for other in callbacks):
        yield "it sets the weights only after the last epoch, which early stopping may never reach."
    if validates and any(isinstance(other, BestModel) and other.select != "last" for other in callbacks):
        yield "its average is never validated, so it cannot be the best model. Set checkpoint.select=last."
