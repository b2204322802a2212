"""Keeps the run's `model/` folder."""

import logging
import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from lockstep.callbacks.noise import exceeds_noise, parts_of_rows
from lockstep.distributed.lightning_internals import callbacks_of
from lockstep.distributed.ranks import Ranks
from lockstep.storage.checkpoints import refuse_non_finite
from lockstep.storage.saved_model import read_weights, save_description, save_weights, saved_facts

log = logging.getLogger(__name__)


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
        self._parts: dict[str, np.ndarray] = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._last_step:
            trainer.should_stop = True  # Lightning then validates, whatever the interval

    def on_validation_epoch_start(self, trainer: Trainer, module: Any) -> None:
        # A run's only validation is compared with no other.
        if self.select == "auto" and self._selects(trainer) and (self.best or trainer.global_step < self._last_step):
            self._parts = self._parts or Ranks.of(trainer).on_rank_zero(
                lambda: parts_of_rows(module.data.splits["val"])
            )
            module.next_parts = self._parts

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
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
