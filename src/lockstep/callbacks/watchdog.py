"""Ends a job that has stopped making progress."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from lockstep.distributed.stall_timer import LOADING, StallTimer
from lockstep.mixing import Step


class Watchdog(Callback):
    """Ends the job when a step, a validation batch or a save takes too long, and prints each rank's stack.

    Args:
        timeout_s: The limit. Starting, compiling and finding the place in a resumed stream get 20 times as long.
        run_dir: A folder that all ranks share. With it, the message also names a rank that is frozen or dead.
    """

    def __init__(self, timeout_s: float = 600, run_dir: str | os.PathLike[str] | None = None) -> None:
        self.timeout_s, self.run_dir = timeout_s, Path(run_dir) if run_dir else None
        self._running = ExitStack()

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        timer = StallTimer(self.timeout_s, trainer.global_rank, trainer.world_size, self.run_dir)
        self.timer = self._running.enter_context(timer)
        self._compiles, self._trainer = bool(module.settings.model.compile), trainer
        self._task = ""
        self._seeking: set[str] = set()  # streams that were under way, and have not had a step since the resume

    def teardown(self, *_: Any, **__: Any) -> None:
        self._running.close()

    def on_exception(self, *_: Any) -> None:
        self._running.close()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        taken = trainer.train_dataloader.plan.counts(trainer.global_step)  # type: ignore[union-attr]
        self._seeking = {name for name, steps in taken.items() if steps and module.data.tasks[name].spec.streaming}
        self._between_steps("starting")

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Step, batch_idx: int) -> None:
        # Another rank may still be finding its place in this stream, so the allowance lasts until the next step.
        self._seeking.discard(self._task)
        self._task = batch.task
        self.timer.beat(f"computing step {batch.step + 1}, task {batch.task!r}", self._slow())

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Step, batch_idx: int) -> None:
        self._between_steps(f"waiting for the others after step {trainer.global_step}, task {batch.task!r}")

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self._between_steps(f"saving step {trainer.global_step}")

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._between_steps(f"saving the model of step {trainer.global_step}")

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        tasks = ", ".join(repr(step.task) for step in batch)
        self.timer.beat(f"{trainer.state.stage} after step {trainer.global_step}, with {tasks}", self._compiles)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def _slow(self) -> bool:
        return self._compiles or bool(self._seeking)

    def _between_steps(self, doing: str) -> None:
        """Lightning has no hook before it asks for a batch, so the loader says whether it is being waited for."""

        def describe() -> str:
            loader: Any = self._trainer.train_dataloader
            steps = [f"step {n + 1}, task {loader.plan[n].task!r}" for n in getattr(loader, "waiting_for", ())]
            return f"{LOADING} for {'; '.join(steps)}" if steps else doing

        self.timer.beat(describe, self._slow())
