"""Keeps the run's `model/` folder."""

import os
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from lockstep.distributed.lightning_internals import callbacks_of
from lockstep.distributed.ranks import Ranks
from lockstep.storage.checkpoints import refuse_non_finite
from lockstep.storage.saved_model import read_weights, save_description, save_weights, saved_facts


class BestModel(Callback):
    """Saves the weights with the highest `val/score`, and makes sure that the last step is validated too.

    Args:
        run_dir: The run's folder. The model goes to its `model/`.
        select: "last" saves the final weights instead. So does a run with nothing to validate on.
    """

    def __init__(self, run_dir: str | os.PathLike[str], select: Literal["best", "last"] = "best") -> None:
        self.folder, self.select = Path(run_dir, "model"), select
        self.best: tuple[float, ...] | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        def open_folder() -> Any:
            facts = saved_facts(self.folder)
            if facts is None or not trainer.global_step:
                save_description(module.network, self.folder, module.seed)
            else:
                read_weights(self.folder)  # notice damage now, and not after the last step
            return facts["standing"] if facts and trainer.global_step else None

        # Read the best score from `model/`, which may be newer than the checkpoint.
        best = Ranks.of(trainer).on_rank_zero(open_folder)
        self.best, self._last_step = best and tuple(best), module.data.total_steps(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._last_step:
            trainer.should_stop = True  # Lightning then validates, whatever the interval

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or self.select != "best" or module.val_score is None:
            return
        if self.best is None or module.val_score > self.best:
            # Weight averaging validated its average. These two hooks swap it in and out again.
            averagers = callbacks_of(trainer, WeightAveraging)
            for callback in averagers:
                callback.on_validation_epoch_start(trainer, module)
            self._save(trainer, module, module.val_score)
            for callback in reversed(averagers):
                callback.on_validation_epoch_end(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.best is None:
            self._save(trainer, module, None)

    def _save(self, trainer: Trainer, module: Any, val_score: tuple[float, ...] | None) -> None:
        weights = module.whole_weights()

        def write() -> None:
            refuse_non_finite(weights, trainer.global_step)
            save_weights(weights, self.folder, {"step": trainer.global_step, "standing": val_score})

        Ranks.of(trainer).on_rank_zero(write)
        self.best = val_score
