"""What happens between two steps, in one order on all ranks: agree, settle, validate, save, leave."""

import logging
import signal
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from lockstep.callbacks.keeper import Keeper
from lockstep.distributed import signals
from lockstep.distributed.layout import slurm_job
from lockstep.distributed.lightning_internals import validate_after_this_batch
from lockstep.distributed.watchdog import LOADING, Watchdog
from lockstep.errors import Exit, LockstepError
from lockstep.mixing import MicroBatch, Plan
from lockstep.model.scoring import standing
from lockstep.module import MultiTaskModule, flatten

log = logging.getLogger(__name__)

SEEKING_STEPS = 32
END = 1  # below every signal's number


class Conductor(Callback):
    """A validation that a signal cuts short is owed. The next run pays it as Lightning's sanity check."""

    def __init__(
        self,
        module: MultiTaskModule,
        plan: Plan,
        val_every: int | None,
        watchdog: Watchdog,
        run_dir: Path,
        identity: dict[str, Any],
        checkpoint: dict[str, Any],
    ) -> None:
        self.module, self.plan, self.val_every, self.watchdog = module, plan, val_every, watchdog
        self.run_dir, self.identity, self.checkpoint = run_dir, identity, checkpoint
        self.ranks, self.settings = module.ranks, module.settings
        self.step = checkpoint.get("global_step", 0)  # steps done
        self.validation_due = checkpoint.get("validation_due", False)
        # A worker's first steps of a stream that was under way are slow: it has to read up to its place.
        taken = plan.counts(self.step)
        streams = [name for name, task in module.network.tasks.items() if task.spec.streaming and taken[name]]
        self._seeking = Counter(dict.fromkeys(streams, SEEKING_STEPS))
        self._asked_to_end = self._over = False
        self._compiles = bool(self.settings.model.compile)

    def on_fit_start(self, trainer: Trainer, _: Any) -> None:
        self.keeper = Keeper(self.run_dir, self.identity, trainer, self.module)
        if self.checkpoint:
            self.keeper.restore(self.checkpoint)
            self.checkpoint.clear()  # lets go of its tensors

    def on_train_start(self, *_: Any) -> None:
        self._await_data()

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: MicroBatch, batch_idx: int) -> None:
        self.watchdog.beat(f"computing step {batch.step + 1}, task {batch.task!r}", self._slow(batch.task))

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: MicroBatch, batch_idx: int) -> None:
        self.keeper.ledger.enter(batch, outputs["task_loss"])
        # Another callback may want to end the run. That has to wait for the end of the step, and for all ranks.
        self._asked_to_end, trainer.should_stop = self._asked_to_end or trainer.should_stop, False
        validate_after_this_batch(trainer, False)
        if not batch.last:
            return
        self.step = batch.step + 1
        self._seeking[batch.task] -= 1
        self.watchdog.beat(f"waiting for the others after step {self.step}, task {batch.task!r}", self._compiles)
        stop = self._agree(trainer)
        self.validation_due = bool(self.module.val_sets) and self._due(self.val_every)
        validate_after_this_batch(trainer, self.validation_due)
        intervals = (self.settings.checkpoint.every_n_steps, self.settings.trainer.log_every_n_steps)
        if not (stop or self.validation_due or any(map(self._due, intervals))):
            return self._await_data(restart_clock=False)
        self.keeper.ledger.settle(self.step, self.module.rate)
        if self.validation_due:
            self._leave_if(stop)
        else:
            self._save(stop)

    def on_validation_batch_start(self, trainer: Trainer, _: Any, batch: MicroBatch, *__: Any) -> None:
        self.watchdog.beat(f"validating after step {self.step}, task {batch.task!r}", self._compiles)
        if self.validation_due:
            self._leave_if(self.ranks.all_reduce_max(signals.received()))

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        if not self.validation_due:  # a sanity check of the user's
            return
        self.validation_due = False
        self.keeper.ledger.log({"step": self.step, **flatten(self.module.scores)})
        now = standing(self.module.scores, [self.module.network.tasks[name] for name in self.plan.active])
        best = self.keeper.best
        if now and self.settings.checkpoint.select == "best" and (best is None or now > tuple(best)):
            self.keeper.keep_model(self.step, now)
        if now and self.keeper.patience.runs_out(now[0]) and self.step < self.plan.steps:
            log.info(f"Stopping early at step {self.step}: no gain in {self.keeper.patience.waited} validations.")
            self._over = True
        self._save(self._agree(trainer))

    def _agree(self, trainer: Trainer) -> int:
        """Returns the signal that any rank has had, or 0. With no signal, it settles whether the run is over."""
        word = self.ranks.all_reduce_max(signals.received() or END * (self._asked_to_end or trainer.should_stop))
        self._over = trainer.should_stop = self._over or word == END or self.step == self.plan.steps
        return 0 if word == END else word

    def _due(self, every: int | None) -> bool:
        return self._over or (every is not None and self.step % every == 0)

    def _slow(self, task: str) -> bool:
        return self._compiles or self._seeking[task] > 0

    def _save(self, stop: int) -> None:
        finished = self._over
        self.watchdog.beat(f"saving step {self.step}")
        if finished and self.keeper.best is None:  # `select` is last, or there is nothing to choose by
            self.keeper.keep_model(self.step, None)
        if not finished:
            self._leave_if(stop)
        if self._due(self.settings.checkpoint.every_n_steps):
            self.keeper.keep_checkpoint(self.step, validation_due=False, finished=finished)
        self._await_data()

    def _await_data(self, restart_clock: bool = True) -> None:
        if restart_clock:
            self.keeper.ledger.restart_clock()
        if self.step < self.plan.steps:
            task = self.plan[self.step].task
            self.watchdog.beat(f"{LOADING} for step {self.step + 1}, task {task!r}", self._slow(task))

    def _leave_if(self, stop: int) -> None:
        if not stop:
            return
        self.watchdog.beat(f"saving step {self.step}")
        self.keeper.keep_checkpoint(self.step, validation_due=self.validation_due, finished=False)
        self.ranks.on_rank_zero(lambda: self._take_leave(signal.Signals(stop)))
        raise Exit(128 + stop)

    def _take_leave(self, stop: signal.Signals) -> None:
        log.info(f"{stop.name}: saved step {self.step}. To continue, repeat the command with run_dir={self.run_dir}")
        if stop == signal.SIGUSR1 and (job := slurm_job()):
            _requeue(job)


def _requeue(job: str) -> None:
    log.info(f"Requeueing job {job}.")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        raise LockstepError(f"The run is saved, but job {job} could not be requeued: {reason}") from None
