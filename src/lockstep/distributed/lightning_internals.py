"""Every use of Lightning's private parts. `tests/distributed/test_lightning_internals.py` pins them."""

from functools import partial
from typing import Any, NamedTuple, TypeVar

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy

from lockstep.errors import InputError

CURRENT_HOOK = "_current_fx_name"  # the attribute of a `LightningModule` that names the hook that is running
STEP_HOOKS = ["on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"]
STEP_HOOKS += ["on_before_optimizer_step", "on_train_batch_end"]

C = TypeVar("C", bound=Callback)


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    """The Trainer's callbacks of one class."""
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def required_callback(trainer: Trainer, kind: type[C], by: Callback) -> C:
    found = callbacks_of(trainer, kind)
    if not found:
        raise InputError(f"{type(by).__name__} needs lockstep.callbacks.{kind.__name__} among the callbacks.")
    return found[0]


class Position(NamedTuple):
    """Where a checkpoint was written. None of it depends on the layout."""

    step: int  # optimizer steps done
    epoch: int  # epochs whose end has been handled
    batch: int  # steps done since then
    validated: bool  # whether a validation has followed the last step
    stopping: bool = False  # whether something has asked for the run to end


def position_of(trainer: Trainer, validated: bool) -> Position:
    loop: Any = trainer.fit_loop
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress.current
    batch = batches.processed if epochs.started > epochs.processed else 0
    return Position(trainer.global_step, epochs.processed, batch, validated, trainer.should_stop)


def resume_at(trainer: Trainer, position: Position) -> None:
    """Make the next `fit` continue from `position`, with the validation and the epoch's end that were still due.

    Lightning's own restart skips or repeats those, depending on the hook in which the checkpoint was written.
    """
    loop: Any = trainer.fit_loop.epoch_loop
    epochs = trainer.fit_loop.epoch_progress
    for counters, value in ((epochs.total, position.epoch), (epochs.current, position.epoch)):
        _set(counters, value)
    _set(loop.batch_progress.total, position.step)
    loop._batches_that_stepped = position.step
    set_global_step(trainer, position.step)
    if not position.batch:
        trainer.should_stop = position.stopping
        return
    if position.step == trainer.max_steps:  # or `fit` would return at once
        set_global_step(trainer, position.step - 1)

    def start_inside_the_epoch(fetcher: Any) -> None:
        del loop.on_run_start
        set_global_step(trainer, position.step)
        _set(loop.batch_progress.current, position.batch)
        loop.batch_progress.is_last_batch = position.batch >= trainer.num_training_batches
        trainer.should_stop = position.stopping
        loop.on_run_start(fetcher)
        if not position.validated:
            loop._batches_that_stepped -= 1
            loop.on_advance_end(fetcher)  # validates, if that is due

    loop.on_run_start = start_inside_the_epoch


def _set(counters: Any, value: int) -> None:
    vars(counters).update(dict.fromkeys(vars(counters), value))


def set_global_step(trainer: Trainer, step: int) -> None:
    _set(trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, step)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write. All ranks must call it."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning saves and broadcasts inside its handlers, and waits for the device at each batch to poll them."""
    private: Any = trainer
    private._signal_connector.register_signal_handlers = lambda: None
    private.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def leave_out_ddp(trainer: Trainer) -> None:
    """Keep the strategy from wrapping the module in torch's DDP. The ranks still begin with rank 0's weights."""
    strategy: Any = trainer.strategy
    if isinstance(strategy, DDPStrategy):
        vars(strategy)["configure_ddp"] = partial(_sync_module_states, trainer.lightning_module)


def has_ddp_hook(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_ddp_comm_hook", None) is not None


def skip_unused_step_hooks(trainer: Trainer) -> None:
    """Lightning takes microseconds over each hook that a callback has not defined, unless that cannot be called."""
    for callback in callbacks_of(trainer, Callback):
        for hook in STEP_HOOKS if type(callback).__module__.startswith("lockstep.") else ():
            if getattr(getattr(callback, hook), "__func__", None) is getattr(Callback, hook):
                setattr(callback, hook, None)


def validates_by_the_clock(trainer: Trainer) -> bool:
    return trainer._val_check_time_interval is not None  # type: ignore[attr-defined]


def leave_buffers_unaveraged(trainer: Trainer) -> None:
    """An encoder's buffers are whole numbers, such as positions, which a moving average would round down."""
    for callback in callbacks_of(trainer, WeightAveraging):
        callback._use_buffers = False


def swa_first_epoch(callback: StochasticWeightAveraging) -> float:
    """Its `swa_epoch_start`: an epoch's number from 1, or a share of the epochs."""
    return callback._swa_epoch_start
