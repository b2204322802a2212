"""Stops all ranks at the same point, after a signal or a callback's request."""

import logging
import signal
import subprocess
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, WeightAveraging

from lockstep.callbacks.checkpointer import Checkpointer
from lockstep.distributed import signals
from lockstep.distributed.layout import slurm_job
from lockstep.distributed.lightning_internals import callbacks_of, leave_signals_alone, required_callback
from lockstep.distributed.ranks import Ranks
from lockstep.errors import Exit, LockstepError

log = logging.getLogger(__name__)


class SafeStop(Checkpoint):
    """Saves and exits at a step boundary after SIGTERM, SIGUSR1 or Ctrl-C on any rank. It needs a `Checkpointer`.

    If that interrupts a validation, the resumed run repeats it first. Under SLURM, SIGUSR1 also requeues the job.
    When a callback sets `trainer.should_stop` on one rank, it sets it on all. It subclasses `Checkpoint` so that
    Lightning calls it after the other callbacks.
    """

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._checkpointer = required_callback(trainer, Checkpointer, by=self)
        self._listening = ExitStack()
        leave_signals_alone(trainer)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._listening.enter_context(signals.deferred())

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if received := self._agree(trainer):
            self._save_and_exit(trainer, received)

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and (received := self._agree(trainer)):
            for callback in reversed(callbacks_of(trainer, WeightAveraging)):
                callback.on_validation_epoch_end(trainer, pl_module)  # swaps the trained weights back in
            self._save_and_exit(trainer, received)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.on_train_epoch_end(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if (received := self._agree(trainer)) and not trainer.should_stop:
            self._save_and_exit(trainer, received)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._listening.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "_listening"):
            self._listening.close()
        signals.forget()

    def _agree(self, trainer: Trainer) -> int:
        """Share `should_stop` among the ranks. Returns the signal that any of them has received, or 0."""
        ranks = Ranks.of(trainer)
        received, should_stop = signals.received(), trainer.should_stop
        if ranks.all_reduce_max(int(bool(received or should_stop))):  # one collective in an ordinary step
            received, should_stop = map(max, zip(*ranks.all_gather((received, should_stop)), strict=True))
        trainer.should_stop = should_stop
        return received

    def _save_and_exit(self, trainer: Trainer, number: int) -> None:
        self._checkpointer.save(trainer)
        name, run_dir = signal.Signals(number).name, self._checkpointer.run_dir

        def announce() -> None:
            log.info(
                f"{name}: saved step {trainer.global_step}. To continue, repeat the command with run_dir={run_dir}"
            )
            if number == signals.REQUEUE and (job := slurm_job()):
                _requeue(job)

        Ranks.of(trainer).on_rank_zero(announce)
        raise Exit(128 + number)


def _requeue(job: str) -> None:
    log.info(f"Requeueing job {job}.")
    try:
        with signals.blocking_sigterm():
            subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        raise LockstepError(f"The run is saved, but job {job} could not be requeued: {reason}") from None
