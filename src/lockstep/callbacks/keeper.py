"""Saves what a run must not lose: `model/` and the checkpoint."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lockstep.callbacks.ledger import Ledger
from lockstep.callbacks.patience import Patience
from lockstep.checkpoints import save_checkpoint
from lockstep.distributed.state import TrainingState
from lockstep.distributed.zero import ZeroStrategy, zero_state
from lockstep.errors import LockstepError
from lockstep.files import write_json
from lockstep.model.saving import save_weights, saved_facts
from lockstep.module import MultiTaskModule


class Keeper:
    """All ranks call every method, since DeepSpeed needs them all to put the weights together."""

    def __init__(self, run_dir: Path, identity: dict[str, Any], trainer: Trainer, module: MultiTaskModule) -> None:
        self.run_dir, self.identity, self.trainer = run_dir, identity, trainer
        self.ranks, self.settings = module.ranks, module.settings
        self.ledger = Ledger(self.ranks, trainer.loggers)
        self.patience = Patience(self.settings.early_stopping.patience, self.settings.early_stopping.min_delta)
        state = zero_state if isinstance(trainer.strategy, ZeroStrategy) else TrainingState
        self.state = state(module.network, trainer.optimizers[0], self.ranks.rank == 0)
        # The saved model speaks for itself: it may be newer than the checkpoint.
        self.best = (self.ranks.on_rank_zero(lambda: saved_facts(run_dir / "model")) or {}).get("standing")

    def keep_model(self, step: int, standing: tuple[float, float] | None) -> None:
        weights = self.state.weights()
        facts = {"step": step, "standing": standing}
        self.ranks.on_rank_zero(lambda: save_weights(_finite(weights, step), self.run_dir / "model", facts))
        self.best = standing

    def keep_checkpoint(self, step: int, *, validation_due: bool, finished: bool) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        content: dict[str, Any] = {
            "global_step": step,
            "validation_due": validation_due,
            "finished": finished,
            "identity": self.identity,
            "state_dict": self.state.weights(),
            "moments": self.state.moments(),
            "precision": self.trainer.precision_plugin.state_dict(),
            "callbacks": {callback.state_key: callback.state_dict() for callback in callbacks},
            "patience": asdict(self.patience),
            "audit": self.ledger.audit(),
            "history": self.ledger.history,
        }

        def write() -> None:
            _finite(content["state_dict"], step)
            save_checkpoint(content, self.run_dir, self.settings.checkpoint.keep)
            write_json(self.run_dir / "audit.json", content["audit"])
            for logger in self.trainer.loggers:
                logger.save()

        self.ranks.on_rank_zero(write)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.state.restore(checkpoint["state_dict"], checkpoint["moments"])
        if checkpoint["precision"]:
            self.trainer.precision_plugin.load_state_dict(checkpoint["precision"])
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if state := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        self.patience = Patience(**checkpoint["patience"])
        self.ledger.load(checkpoint["audit"], checkpoint["history"])


def _finite(weights: dict[str, Tensor], step: int) -> dict[str, Tensor]:
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise LockstepError(f"{name} is not finite after step {step}, so it was not saved. Lower optim.lr.")
    return weights
