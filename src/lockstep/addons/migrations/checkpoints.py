"""Checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch


def upgrade_checkpoint(checkpoint: dict[str, Any], module: Any) -> None:
    """Rewrite a checkpoint of format 1 in place, for the `MultiTaskModule` that is about to resume from it.

    Format 1 held the weights and AdamW's moments by parameter name, and no epochs or scheduler.
    """
    names = {id(parameter): name for name, parameter in module.network.named_parameters()}
    checkpoint["state_dict"] = {
        key: checkpoint["state_dict"][names[id(tensor)]] if id(tensor) in names else tensor
        for key, tensor in module.state_dict(keep_vars=True).items()
    }
    _upgrade_optimizer(checkpoint, module, names)
    _upgrade_position(checkpoint, module)
    _upgrade_callbacks(checkpoint, module.trainer.early_stopping_callbacks, checkpoint.pop("patience"))


def _upgrade_optimizer(checkpoint: dict[str, Any], module: Any, names: Mapping[int, str]) -> None:
    step, moments = checkpoint["global_step"], checkpoint.pop("moments")
    optimizer = module.optimization.build(module.network, module.features)
    scheduler = module.optimization.scheduler(optimizer, module.data.total_steps(module.trainer))
    scheduler.last_epoch = step
    for group, share in zip(optimizer.param_groups, scheduler.lr_lambdas, strict=True):
        group["lr"] = group["initial_lr"] * share(step)
    ordered = [names[id(parameter)] for group in optimizer.param_groups for parameter in group["params"]]
    state = {index: moments[name] for index, name in enumerate(ordered) if name in moments}
    checkpoint["optimizer_states"] = [optimizer.state_dict() | {"state": state}]
    checkpoint["lr_schedulers"] = [scheduler.state_dict()]
    if loss_scale := checkpoint.pop("precision"):
        checkpoint[type(module.trainer.precision_plugin).__qualname__] = loss_scale


def _upgrade_position(checkpoint: dict[str, Any], module: Any) -> None:
    step, validation_is_due = checkpoint["global_step"], checkpoint.pop("validation_due")
    epoch_steps = module.data.epoch_steps(module.trainer.limit_train_batches)
    epoch = (step - 1 if validation_is_due else step) // epoch_steps  # an epoch ends only after its validation
    checkpoint["position"] = {
        "step": step,
        "epoch": epoch,
        "batch": step - epoch * epoch_steps,
        "validated": not validation_is_due,
        "stopping": checkpoint["finished"] or step == module.trainer.max_steps,
    }


def _upgrade_callbacks(checkpoint: dict[str, Any], early_stoppers: list[Any], patience: Mapping[str, Any]) -> None:
    checkpoint["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if state}
    for callback in early_stoppers:
        if callback.monitor == "val/score" and patience["best"] is not None:
            best = torch.tensor(patience["best"], dtype=torch.float64)
            waited = {"best_score": best, "wait_count": patience["waited"]}
            checkpoint["callbacks"][callback.state_key] = callback.state_dict() | waited
