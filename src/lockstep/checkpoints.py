"""Checkpoint files: Lightning's usual content, in plain tensors and containers, and the same under every strategy."""

import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lockstep.errors import InputError, LockstepError
from lockstep.files import replacing

FORMAT = 2
LAST = Path("checkpoints", "last.ckpt")


def save_checkpoint(content: dict[str, Any], run_dir: Path, keep: int) -> None:
    """Replace `last.ckpt`. With `keep` above 1, that many are also kept under their steps' names."""
    last = run_dir / LAST
    _write(content, last)
    if keep > 1:
        with replacing(last.with_name(f"step-{content['global_step']:09}.ckpt")) as partial:
            shutil.copyfile(last, partial)
        for old in sorted(last.parent.glob("step-*.ckpt"))[:-keep]:
            old.unlink()


def _write(content: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch reports a full disk as an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint of any released format. It runs no pickled code."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or holds more than tensors and plain values"
        raise InputError(f"Cannot read the checkpoint {path}: {reason}.") from None
    found = content.get("format") if isinstance(content, dict) else None
    if found not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {found}, and this Lockstep reads checkpoints up to format {FORMAT}.")
    return {"pytorch-lightning_version": lightning.__version__} | content


class CheckpointFiles(TorchCheckpointIO):
    """Makes Lightning read and write checkpoints as this module does."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        _write(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return load_checkpoint(Path(path))


def refuse_non_finite(weights: Mapping[str, torch.Tensor], step: int) -> None:
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise LockstepError(f"{name} is not finite after step {step}, so it was not saved. Lower optim.lr.")


def upgrade_format_1(checkpoint: dict[str, Any], module: Any) -> None:
    """Rewrite a checkpoint of format 1 in place, for the `MultiTaskModule` that is about to resume from it.

    Format 1 held the weights and AdamW's moments by parameter name, and no epochs or scheduler.
    """
    trainer, step, due = module.trainer, checkpoint["global_step"], checkpoint.pop("validation_due")
    names = {id(parameter): name for name, parameter in module.network.named_parameters()}
    checkpoint["state_dict"] = {
        key: checkpoint["state_dict"][names[id(tensor)]] if id(tensor) in names else tensor
        for key, tensor in module.state_dict(keep_vars=True).items()
    }

    optimizer, moments = module.optimization.build(module.network), checkpoint.pop("moments")
    scheduler = module.optimization.scheduler(optimizer, module.data.total_steps(trainer))
    scheduler.last_epoch = step
    for group, share in zip(optimizer.param_groups, scheduler.lr_lambdas, strict=True):
        group["lr"] = group["initial_lr"] * share(step)
    ordered = [names[id(parameter)] for group in optimizer.param_groups for parameter in group["params"]]
    state = {index: moments[name] for index, name in enumerate(ordered) if name in moments}
    checkpoint["optimizer_states"] = [optimizer.state_dict() | {"state": state}]
    checkpoint["lr_schedulers"] = [scheduler.state_dict()]
    if loss_scale := checkpoint.pop("precision"):
        checkpoint[type(trainer.precision_plugin).__qualname__] = loss_scale

    epoch_steps = module.data.epoch_steps(trainer.limit_train_batches)
    epoch = (step - due) // epoch_steps
    position = {"step": step, "epoch": epoch, "batch": step - epoch * epoch_steps, "validated": not due}
    checkpoint["position"] = position | {"stopping": checkpoint["finished"] or step == trainer.max_steps}

    patience = checkpoint.pop("patience")
    checkpoint["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if state}
    for callback in trainer.callbacks:
        if isinstance(callback, EarlyStopping) and callback.monitor == "val/score" and patience["best"] is not None:
            best = torch.tensor(patience["best"], dtype=torch.float64)
            waited = {"best_score": best, "wait_count": patience["waited"]}
            checkpoint["callbacks"][callback.state_key] = callback.state_dict() | waited
