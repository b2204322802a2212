"""The record of a run: what each rank received, the losses, and the scores."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch.loggers import Logger
from torch import Tensor

from lockstep.distributed.ranks import Ranks
from lockstep.errors import LockstepError
from lockstep.mixing import MicroBatch


class _Entry(NamedTuple):
    step: int
    task: str
    examples: int
    tokens: int
    wait_s: float
    loss: float
    rows: str  # filled in only if the loss is not finite


class Ledger:
    """Losses stay on the device until `settle`, so that a step never waits for one."""

    def __init__(self, ranks: Ranks, loggers: Sequence[Logger]) -> None:
        self.ranks, self.loggers = ranks, loggers
        self.steps: Counter[str] = Counter()
        self.per_rank: list[dict[str, Any]] = []
        self.history: list[dict[str, float]] = []
        self.seconds = 0.0  # in training steps; validating and saving are left out
        self._open: list[tuple[MicroBatch, Tensor]] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def enter(self, batch: MicroBatch, loss: Tensor) -> None:
        self._open.append((batch, loss))

    def settle(self, step: int, lr: float) -> None:
        """All ranks pool their entries. If a loss is not finite, all of them raise."""
        losses = torch.stack([loss for _, loss in self._open]).tolist()
        mine = [_entry(batch, loss) for (batch, _), loss in zip(self._open, losses, strict=True)]
        parts = self._open[-1][0].part + 1
        self._open = []
        pooled = self.ranks.all_gather((mine, time.perf_counter() - self._since))
        seconds = pooled[0][1]
        self._refuse_non_finite([entries for entries, _ in pooled])

        steps = Counter(entry.task for entry in mine[::parts])
        loss: dict[str, float] = defaultdict(float)
        for rank, (entries, _) in enumerate(pooled):
            if rank == len(self.per_rank):
                self.per_rank.append({"rank": rank, "examples": {}, "tokens": 0, "data_wait_s": 0.0})
            record = self.per_rank[rank]
            for entry in entries:
                record["examples"][entry.task] = record["examples"].get(entry.task, 0) + entry.examples
                record["tokens"] += entry.tokens
                record["data_wait_s"] += entry.wait_s
                loss[f"train/{entry.task}/loss"] += entry.loss / (self.ranks.world_size * parts * steps[entry.task])
        self.steps += steps
        self.seconds += seconds
        speed = {
            "speed/seconds": seconds,
            "speed/tokens_per_s": sum(entry.tokens for entries, _ in pooled for entry in entries) / seconds,
            "speed/data_wait": max(sum(entry.wait_s for entry in entries) / spent for entries, spent in pooled),
        }
        self.log({"step": step, "lr": lr, **loss, **speed})

    @staticmethod
    def _refuse_non_finite(by_rank: list[list[_Entry]]) -> None:
        faults = [(entry, rank) for rank, entries in enumerate(by_rank) for entry in entries if entry.rows]
        if faults:
            entry, rank = min(faults, key=lambda fault: (fault[0].step, not fault[0].examples))
            error = LockstepError(
                f"The loss is not finite ({entry.loss}) at step {entry.step + 1}, task {entry.task!r}, on rank "
                f"{rank}, with the rows at {entry.rows}. Check those rows, or lower optim.lr."
            )
            error.on_all_ranks = True
            raise error

    def log(self, row: dict[str, float]) -> None:
        self.history.append(row)
        for logger in self.loggers:
            logger.log_metrics({key: value for key, value in row.items() if key != "step"}, int(row["step"]))

    def audit(self) -> dict[str, Any]:
        validations = sum("lr" not in row for row in self.history)
        return {"steps": dict(self.steps), "ranks": self.per_rank, "train_s": self.seconds, "validations": validations}

    def load(self, audit: dict[str, Any], history: list[dict[str, float]]) -> None:
        """Log the history again, so that the logs hold each step once however often the run was cut."""
        self.steps, self.per_rank, self.seconds = Counter(audit["steps"]), audit["ranks"], audit["train_s"]
        for row in history:
            self.log(row)


def _entry(batch: MicroBatch, loss: float) -> _Entry:
    rows = ""
    if not math.isfinite(loss):
        lines = defaultdict(list)
        for example in sorted(batch.data.examples, key=lambda example: example.line):
            lines[example.file].append(str(example.line))
        rows = "; ".join(f"{file}, lines {', '.join(numbers)}" for file, numbers in lines.items())[:600]
    tokens = len(batch.data.ids) if batch.ids else 0
    return _Entry(batch.step, batch.task, len(batch.ids), tokens, batch.wait_s, loss, rows)
