"""Writes the checkpoint that a run resumes from."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lockstep.distributed.lightning_internals import dump_checkpoint
from lockstep.distributed.ranks import Ranks
from lockstep.files import write_json
from lockstep.storage.checkpoints import LAST, refuse_non_finite, save_checkpoint


class Checkpointer(Checkpoint):
    """Keeps `checkpoints/last.ckpt` up to date. A kill or a full disk leaves the previous one whole.

    Args:
        run_dir: The run's folder.
        every_n_steps: Steps between checkpoints. One is also written when training ends.
        keep: Above 1, that many are also kept under their steps' names.
    """

    def __init__(self, run_dir: str | os.PathLike[str], every_n_steps: int | None = 500, keep: int = 1) -> None:
        self.run_dir, self.every_n_steps, self.keep = Path(run_dir), every_n_steps, keep

    @property
    def last(self) -> Path | None:
        """The checkpoint to pass as `ckpt_path`, or None if there is none yet."""
        return self.run_dir / LAST if (self.run_dir / LAST).exists() else None

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.every_n_steps and trainer.global_step % self.every_n_steps == 0 and not trainer.should_stop:
            self.save(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.save(trainer, finished=True)

    def save(self, trainer: Trainer, finished: bool = False) -> None:
        """All ranks must call it. If rank 0 cannot write, all of them raise."""
        content: dict[str, Any] = dump_checkpoint(trainer) | {"finished": finished}

        def write() -> None:
            refuse_non_finite(content["state_dict"], trainer.global_step)
            save_checkpoint(content, self.run_dir, self.keep)
            write_json(self.run_dir / "audit.json", content["audit"])
            for logger in trainer.loggers:
                logger.save()

        Ranks.of(trainer).on_rank_zero(write)
