"""Every use of Lightning's private parts. `tests/test_lightning_internals.py` pins them."""

import sys
from typing import Any

from lightning.pytorch import Trainer


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning saves and broadcasts inside its handlers, and waits for the device at each batch to poll them."""
    private: Any = trainer
    private._signal_connector.register_signal_handlers = lambda: None
    private.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def set_global_step(trainer: Trainer, step: int) -> None:
    """Batches count from 0 again, so a change in accumulation cannot put them out of line with the steps."""
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step


def validate_after_this_batch(trainer: Trainer, due: bool) -> None:
    """Lightning's own interval counts micro-batches, which depend on the layout."""
    trainer.val_check_batch = 1 if due else sys.maxsize
