"""A callback through which a test decides where in a run things happen."""

import io
import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from lockstep.callbacks import Watchdog
from lockstep.distributed import signals
from lockstep.distributed.lightning_internals import callbacks_of


class Paced(Callback):
    """Trains up to the step in the file `limit`, and waits there. Rank 0 dies saving step N if `kill-N` exists."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_train_batch_start(self, trainer, *_):
        while trainer.global_step >= int((self.folder / "limit").read_text()) and not signals.received():
            (self.folder / f"rank-{trainer.global_rank}-of-{trainer.world_size}-at-{trainer.global_step}").touch()
            callbacks_of(trainer, Watchdog)[0].timer.beat("waiting for the test")
            time.sleep(0.1)

    def on_save_checkpoint(self, trainer, *_):
        order, save = self.folder / f"kill-{trainer.global_step}", torch.save

        def save_half(content, file):
            save(content, whole := io.BytesIO())
            file.write(whole.getvalue()[: whole.tell() // 2])
            file.flush()
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

        if trainer.is_global_zero and order.exists():
            torch.save = save_half
