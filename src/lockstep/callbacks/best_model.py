"""Keeps the run's `model/` folder."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from lockstep.data.holdout import groups_to_split
from lockstep.distributed.lightning_internals import callbacks_of
from lockstep.distributed.ranks import Ranks
from lockstep.storage.checkpoints import refuse_non_finite
from lockstep.storage.saved_model import read_weights, save_description, save_weights, saved_facts

log = logging.getLogger(__name__)

PARTS = 10  # of the validation rows
NOISE_FACTOR = 2.5  # standard errors


@dataclass(frozen=True)
class Outside:
    """The rows that are not in one `part`."""

    part: int
    of_row: np.ndarray

    def __contains__(self, row: Any) -> bool:
        return bool(self.of_row[row] != self.part)


def deal(groups: np.ndarray) -> np.ndarray:
    """Each row's part, given its group. A group stays in one part, unless there are too few groups to compare."""
    names, numbers = np.unique(groups, return_inverse=True)
    if len(names) < PARTS // 2:
        numbers = np.arange(len(groups))
    # Each round starts one part further, or a file whose labels alternate would give a part only one of them.
    return (numbers + numbers // PARTS) % PARTS


def _val_parts(module: Any) -> list[dict[str, Outside]]:
    dealt = {}
    for name, feed in module.data.splits["val"].items():
        groups, _ = groups_to_split([(feed.task, feed.docs)], seed=0)
        dealt[name] = deal(groups.of_row[[doc.meta.labelled for doc in feed.docs.with_unlabelled()]])
        dealt[name][module.seen_rows.get(name, [])] = -1
    return [{name: Outside(part, of_row) for name, of_row in dealt.items()} for part in range(PARTS)]


def exceeds_noise(gain: float, better: Sequence[float], worse: Sequence[float]) -> bool:
    """Whether one model's `gain` over another passes a paired t-test on their scores for each part of the rows.

    Parts can be too small to show a gain, as one of F1 for a rare class. So half of the whole gain may pass too.
    """
    gains = [one - other for one, other in zip(better, worse, strict=True)]
    return gain > 0 and max(fmean(gains), gain / 2) > NOISE_FACTOR * stdev(gains) / math.sqrt(len(gains))


class BestModel(Callback):
    """Saves the weights that `select` chooses, and makes sure that the last step is validated too.

    Until training ends, `model/` holds the weights with the highest `val/score` so far, unless `select` is "last".

    Args:
        run_dir: The run's folder. The model goes to its `model/`.
        select: "best" keeps those weights, and "last" saves the final ones. "auto" saves the final ones too, unless
            the best are better by more than noise. A run with nothing to validate on saves the final ones.
    """

    def __init__(self, run_dir: str | os.PathLike[str], select: Literal["auto", "best", "last"] = "auto") -> None:
        self.folder, self.select = Path(run_dir, "model"), select
        # Two validations, each as its "step", its "standing" (a `ValScore`), and the scores of its "parts".
        self.best: dict[str, Any] | None = None
        self.latest: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        def open_folder() -> Any:
            facts = saved_facts(self.folder)
            if facts is None or not trainer.global_step:
                save_description(module.network, self.folder, module.seed)
            else:
                read_weights(self.folder)  # notice damage now, and not after the last step
            return facts if facts and facts["standing"] and trainer.global_step else None

        # Read the best score from `model/`, which may be newer than the checkpoint.
        self.best, self._last_step = Ranks.of(trainer).on_rank_zero(open_folder), module.data.total_steps(trainer)
        self._parts: list[dict[str, Outside]] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._last_step:
            trainer.should_stop = True  # Lightning then validates, whatever the interval

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        # A run's only validation is compared with no other.
        if self.select == "auto" and self._selects(trainer) and (self.best or trainer.global_step < self._last_step):
            module.val_parts = self._parts = self._parts or Ranks.of(trainer).on_rank_zero(lambda: _val_parts(module))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        module.val_parts = []
        if not self._selects(trainer) or module.val_score is None:
            return
        self.latest = {"step": trainer.global_step, "standing": list(module.val_score), "parts": module.part_scores}
        if self.best is None or self.latest["standing"] > self.best["standing"]:
            self.best = self.latest
            # Weight averaging validated its average. These two hooks swap it in and out again.
            averagers = callbacks_of(trainer, WeightAveraging)
            for callback in averagers:
                callback.on_validation_epoch_start(trainer, module)
            self._save(trainer, module)
            for callback in reversed(averagers):
                callback.on_validation_epoch_end(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        step, reason = self.choice(trainer.global_step)
        if self.best is None or step != self.best["step"]:
            self._save(trainer, module)
        if trainer.is_global_zero:
            log.info(f"Keeping the weights of step {step}{', the last' * (step == trainer.global_step)}: {reason}.")

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["latest_validation"] = self.latest

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.latest = checkpoint.get("latest_validation")

    def _selects(self, trainer: Trainer) -> bool:
        return trainer.state.fn == "fit" and not trainer.sanity_checking and self.select != "last"

    def choice(self, last_step: int) -> tuple[int, str]:
        """The step whose weights to keep, and why."""
        best, latest = self.best, self.latest
        if best is None:
            return last_step, "checkpoint.select is last" if self.select == "last" else "there was no choice to make"
        if self.select == "best" or not (latest and latest["parts"] and best.get("parts")):
            return best["step"], "they have the highest val/score"
        gain = best["standing"][0] - latest["standing"][0]
        if best["step"] == last_step or not exceeds_noise(gain, best["parts"], latest["parts"]):
            return last_step, "no earlier validation was better by more than noise"
        return best["step"], f"their val/score is {gain:.3g} above the last step's, which is more than noise"

    def _save(self, trainer: Trainer, module: Any) -> None:
        # The last weights take over the best scores, so that a run that is killed now chooses the same when it resumes.
        weights, facts = module.whole_weights(), (self.best or {"standing": None}) | {"step": trainer.global_step}

        def write() -> None:
            refuse_non_finite(weights, trainer.global_step)
            save_weights(weights, self.folder, facts)

        Ranks.of(trainer).on_rank_zero(write)
