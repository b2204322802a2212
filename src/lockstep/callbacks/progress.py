"""One progress bar for the whole job; in a log file, a line now and then."""

import logging
import time
from typing import Any

from lightning.pytorch import Callback, Trainer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from lockstep.callbacks.conductor import Conductor
from lockstep.mixing import MicroBatch
from lockstep.model.scoring import task_of
from lockstep.report.terminal import figure

log = logging.getLogger(__name__)

LINE_EVERY_S = 30


class ProgressReport(Callback):
    """It runs on rank 0, after the conductor."""

    def __init__(self, conductor: Conductor, bar: bool) -> None:
        self.conductor = conductor
        console = Console()
        self.bar = Progress(
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            auto_refresh=False,  # a thread that holds the terminal's lock would not survive a worker's fork
            disable=not (bar and console.is_terminal),
        )
        self.row = self.bar.add_task("", total=conductor.plan.steps, completed=conductor.step)
        self.latest: dict[str, float] = {}
        self.read = 0
        self.next_line = self.next_draw = 0.0

    def on_train_start(self, *_: Any) -> None:
        self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: MicroBatch, batch_idx: int) -> None:
        step, history, now = self.conductor.step, self.conductor.keeper.ledger.history, time.monotonic()
        if len(history) > self.read:
            for row in history[self.read :]:
                self.latest |= row
            self.read = len(history)
            speed = f"{self.latest['speed/tokens_per_s']:,.0f} tokens/s, data wait {self.latest['speed/data_wait']:.1%}"
            losses = [
                f"{key.split('/')[1]} {value:.3f}" for key, value in self.latest.items() if key.startswith("train/")
            ]
            self.bar.update(self.row, description=speed)
            if now > self.next_line:
                log.info(f"step {step}/{trainer.max_steps}: {speed}; loss {', '.join(sorted(losses))}")
                self.next_line = now + LINE_EVERY_S
        if now > self.next_draw:
            self.bar.update(self.row, completed=step, refresh=True)
            self.next_draw = now + 0.2

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        metrics = {name: module.network.tasks[task_of(name)].metric for name in module.scores}
        scores = [f"{name} {metric} {figure(module.scores[name][metric])}" for name, metric in metrics.items()]
        log.info(f"step {self.conductor.step}/{trainer.max_steps}: validation {', '.join(scores)}")

    def on_train_end(self, *_: Any) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
