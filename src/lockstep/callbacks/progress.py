"""One progress bar for the whole job; in a log file, a line now and then."""

import logging
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from lockstep.callbacks.training_log import TrainingLog
from lockstep.distributed.lightning_internals import callbacks_of, required_callback
from lockstep.scoring import task_of
from lockstep.terminal import figure

log = logging.getLogger(__name__)

LINE_EVERY_S = 30


class ProgressReport(Callback):
    """Prints the time left, the speed, the losses and each validation's scores, on rank 0.

    Args:
        bar: Whether to draw a progress bar too, where the output is a terminal.
    """

    def __init__(self, bar: bool = True) -> None:
        self.draws_bar = bar
        self._bar: Progress | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._steps, self._log = module.data.total_steps(trainer), required_callback(trainer, TrainingLog, by=self)
        self._latest: dict[str, float] = {}
        self._rows_read, self._next_line, self._next_draw = len(self._log.history), 0.0, 0.0
        self._start = trainer.global_step, time.monotonic()
        console = Console()
        if self.draws_bar and console.is_terminal and trainer.is_global_zero:
            self._bar = Progress(
                BarColumn(bar_width=16),
                MofNCompleteColumn(),
                TimeRemainingColumn(),
                TextColumn("{task.description}", markup=False),
                console=console,
                transient=True,
                auto_refresh=False,  # a thread that holds the terminal's lock would not survive a worker's fork
            )
            self._row = self._bar.add_task("", total=self._steps, completed=trainer.global_step)
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        rows, now = [row for row in self._log.history[self._rows_read :] if "lr" in row], time.monotonic()
        self._rows_read = len(self._log.history)
        if rows and trainer.is_global_zero:
            for row in rows:
                self._latest |= row
            self._show_speed(trainer.global_step, now)
        if self._bar and now > self._next_draw:
            self._bar.update(self._row, completed=trainer.global_step, refresh=True)
            self._next_draw = now + 0.2

    def _show_speed(self, step: int, now: float) -> None:
        latest = self._latest
        speed = f"{latest['speed/tokens_per_s']:,.0f} tokens/s, data wait {latest['speed/data_wait']:.1%}"
        if self._bar:
            self._bar.update(self._row, description=speed)
        if now > self._next_line:
            losses = [f"{key.split('/')[1]} {value:.3f}" for key, value in latest.items() if key.startswith("train/")]
            first_step, started = self._start
            left = timedelta(seconds=round((now - started) / (step - first_step) * (self._steps - step)))
            log.info(f"step {step}/{self._steps}, {left} left: {speed}; loss {', '.join(sorted(losses))}")
            self._next_line = now + LINE_EVERY_S

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and trainer.is_global_zero:
            metrics = {name: module.network.tasks[task_of(name)].metric for name in module.scores}
            scores = [f"{name} {metric} {figure(module.scores[name].get(metric))}" for name, metric in metrics.items()]
            log.info(f"step {trainer.global_step}/{self._steps}: validation {', '.join(scores)}")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.on_exception()
        reasons = [each.stopping_reason_message for each in callbacks_of(trainer, EarlyStopping)]
        if trainer.global_step < self._steps and trainer.is_global_zero:
            reason = next(filter(None, reasons), "a callback asked for it.").removesuffix(" Signaling Trainer to stop.")
            log.info(f"Stopping early at step {trainer.global_step}: {reason}")

    def on_exception(self, *_: Any) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
