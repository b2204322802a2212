"""Checkpoint files: Lightning's usual content, in plain tensors and containers, and the same under every strategy."""

import os
import pickle
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lockstep.errors import InputError, LockstepError
from lockstep.files import replacing
from lockstep.imports import import_path, resolve
from lockstep.step.optimizer import SCHEDULES
from lockstep.storage.building import manifest_in
from lockstep.storage.manifest import import_paths
from lockstep.storage.trust import allow_imports, check_imports, is_installed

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


def check_intact(path: Path) -> None:
    """Compare each tensor and the rest of a checkpoint with the CRC-32 that `torch.save` wrote, and torch ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to write none
            intact = not has_checksums or archive.testzip() is None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    except Exception:  # a damaged header can make zipfile raise almost anything
        intact = False
    if not intact:
        raise InputError(
            f"Cannot read the checkpoint {path}: it is damaged. Replace it with a copy or with an earlier one, "
            "or delete it to start again."
        )


def check_code(path: Any, given: Mapping[str, Any], trust_code: bool) -> None:
    """Before `load_from_checkpoint`: refuse a damaged file, and one that would run code that the user did not choose.

    Args:
        path: The checkpoint.
        given: The caller's own arguments, which replace the saved ones.
        trust_code: Check only for damage, and let it import from its own folder.
    """
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        if not trust_code:
            raise InputError("Only a checkpoint in a local file can be checked. Download it, or set trust_code=True.")
        return
    if trust_code:
        check_intact(Path(path))
        return allow_imports(Path(path))
    content = load_checkpoint(Path(path))
    saved = content.get("hyper_parameters", {})
    # Lightning would also take arguments from the keys of its early releases, which Lockstep never writes.
    unusual = content.keys() & {"hparams", "module_arguments"} or content.get("hparams_name", "kwargs") != "kwargs"
    if unusual or "data" not in {*saved, *given}:
        raise InputError(f"{path} does not describe its model. Continue it with ckpt_path, or open its run's model/.")
    names = {key: str(saved[key]) for key in ("optimizer", "schedule") if key in saved and key not in given}
    tasks = {} if "data" in given else import_paths(manifest_in(saved["data"]))
    check_imports(names | tasks, Path(path), trust_code)
    try:
        schedule = resolve(names.get("schedule", "linear"), SCHEDULES, "schedule")
    except InputError:
        return  # such as a lambda. Only further training needs it, and says so.
    if is_installed(schedule) and import_path(schedule) not in SCHEDULES.values():
        raise InputError(
            f"schedule: {path} would call {names['schedule']}. If that is a schedule, set trust_code=True."
        )


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint of any released format. It runs no pickled code."""
    check_intact(path)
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


class _CheckedFiles(TorchCheckpointIO):
    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if Path(path).is_file():
            check_intact(Path(path))
        return super().load_checkpoint(path, *args, **kwargs)


def check_on_loading(trainer: lightning.Trainer) -> None:
    """Make a Trainer that has Lightning's default checkpoint plugin refuse a damaged `ckpt_path`."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = _CheckedFiles()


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
