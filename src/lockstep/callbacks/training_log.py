"""Logs the loss and the speed over all ranks, counts what each rank received, and refuses a loss that is not finite."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor

from lockstep.distributed.ranks import Ranks
from lockstep.errors import LockstepError
from lockstep.mixing import MicroBatch, Step
from lockstep.scoring import flatten


class _Entry(NamedTuple):
    """One task in one micro-batch on one rank."""

    step: int
    task: str
    examples: int
    tokens: int
    loss: float  # its part of the step's mean loss
    rows: str  # its files and lines, filled in only if the loss is not finite


class TrainingLog(Callback):
    """`MultiTaskModule` adds this callback by itself.

    Losses stay on the device, so that a step never waits for one. The ranks exchange them every
    `log_every_n_steps`, and before each validation and checkpoint.

    Args:
        replay_to: Loggers that start empty after a resume. They get the checkpoint's history again.

    Attributes:
        history: Every logged row so far, each with its `step`.
    """

    def __init__(self, replay_to: Sequence[Logger] = ()) -> None:
        self.replay_to = replay_to
        self.history: list[dict[str, float]] = []
        self.steps: Counter[str] = Counter()
        self.per_rank: list[dict[str, Any]] = []
        self.seconds = 0.0  # spent in training steps; validating and saving are left out
        self._pending: list[tuple[Step, list[dict[str, Tensor]]]] = []
        self._since: float | None = None  # None while the clock is stopped
        self._lr = 0.0

    def audit(self) -> dict[str, Any]:
        """The content of `audit.json`."""
        validations = sum("lr" not in row for row in self.history)
        return {"steps": dict(self.steps), "ranks": self.per_rank, "train_s": self.seconds, "validations": validations}

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Step, batch_idx: int) -> None:
        self._lr = trainer.optimizers[0].param_groups[0]["lr"]
        if self._since is None:
            self._since = time.perf_counter() - batch.wait_s

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Step, batch_idx: int) -> None:
        self._pending.append((batch, outputs["task_losses"]))
        if trainer.global_step % (trainer.log_every_n_steps or 50) == 0:  # type: ignore[attr-defined]
            row = self.flush(trainer, stop_clock=False)
            losses = {key: value for key, value in row.items() if key.startswith("train/")}
            # `module.log_dict` would take as long as a whole step on a GPU.
            trainer.callback_metrics.update({key: torch.tensor(value) for key, value in losses.items()})
            trainer.progress_bar_metrics.update(losses)

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        self.flush(trainer)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:  # the module has logged these already
            self.history.append({"step": trainer.global_step, **flatten(module.scores, "val", module.val_score)})

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.flush(trainer)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.flush(trainer)
        checkpoint |= {"audit": self.audit(), "history": self.history}

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            audit, self.history = checkpoint["audit"], checkpoint["history"]
            self.steps, self.per_rank, self.seconds = Counter(audit["steps"]), audit["ranks"], audit["train_s"]
            for row in self.history:
                _log(self.replay_to, row)

    def flush(self, trainer: Trainer, stop_clock: bool = True) -> dict[str, float]:
        """Log one row for the steps since the last. All ranks must call it, and all raise if a loss is not finite."""
        pending, self._pending, row = self._pending, [], {}
        if pending and self._since is not None:
            losses = iter(torch.stack([x for _, parts in pending for part in parts for x in part.values()]).tolist())
            entries = [
                _entry(batch, task, next(losses)) for step, _ in pending for batch in step for task in step.tasks
            ]
            now, wait_s = time.perf_counter(), sum(step.wait_s for step, _ in pending)
            by_rank = Ranks.of(trainer).all_gather((entries, wait_s, now - self._since))
            self._since = now
            row = {"step": trainer.global_step, "lr": self._lr}
            row |= self._count(Counter(task for step, _ in pending for task in step.tasks), by_rank)
            self.history.append(row)
            _log(trainer.loggers, row)
        if stop_clock:
            self._since = None
        return row

    def _count(self, steps: Counter[str], by_rank: list[tuple[list[_Entry], float, float]]) -> dict[str, float]:
        """Add each rank's (entries, seconds waited, seconds in all) to the audit. Returns the losses and the speed."""
        _refuse_non_finite([entries for entries, *_ in by_rank])
        losses, tokens, seconds = defaultdict(list), 0, by_rank[0][2]
        for rank, (entries, wait_s, _) in enumerate(by_rank):
            if rank == len(self.per_rank):
                self.per_rank.append({"rank": rank, "examples": {}, "tokens": 0, "data_wait_s": 0.0})
            record = self.per_rank[rank]
            record["data_wait_s"] += wait_s
            for entry in entries:
                record["examples"][entry.task] = record["examples"].get(entry.task, 0) + entry.examples
                record["tokens"] += entry.tokens
                tokens += entry.tokens
                losses[entry.task].append(entry.loss)
        self.steps += steps
        self.seconds += seconds
        return {f"train/{task}/loss": math.fsum(each) / steps[task] for task, each in losses.items()} | {
            "speed/seconds": seconds,
            "speed/tokens_per_s": tokens / seconds,
            "speed/data_wait": max(wait_s / spent for _, wait_s, spent in by_rank),
        }


def _log(loggers: Sequence[Logger], row: dict[str, float]) -> None:
    for logger in loggers:
        logger.log_metrics({key: float(value) for key, value in row.items() if key != "step"}, int(row["step"]))


def _entry(batch: MicroBatch, task: str, loss: float) -> _Entry:
    rows = ""
    if not math.isfinite(loss):
        lines = defaultdict(list)
        for file, line in sorted((example.doc.meta.file, example.doc.meta.line) for example in batch.data.examples):
            lines[file].append(str(line))
        rows = "; ".join(f"{file}, lines {', '.join(numbers)}" for file, numbers in lines.items())[:600]
    whole = int((batch.data.own(task)[0].first_windows == 0).sum()) if batch.ids and batch.data.trains(task) else 0
    tokens = len(batch.data.ids) if batch.ids and task == batch.task else 0  # joined tasks add no tokens of their own
    return _Entry(batch.step, task, whole, tokens, loss, rows)


def _refuse_non_finite(by_rank: list[list[_Entry]]) -> None:
    if faults := [(entry, rank) for rank, entries in enumerate(by_rank) for entry in entries if entry.rows]:
        entry, rank = min(faults, key=lambda fault: (fault[0].step, not fault[0].tokens))
        error = LockstepError(
            f"The loss is not finite ({entry.loss}) at step {entry.step + 1}, task {entry.task!r}, on rank "
            f"{rank}, with the rows at {entry.rows}. Check those rows, or lower optim.lr."
        )
        error.on_all_ranks = True
        raise error
