"""Checkpoint files: Lightning's usual content, in plain tensors and containers, and the same under every strategy."""

import hashlib
import os
import pickle
import shutil
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lockstep import registry
from lockstep.distributed import lightning_internals
from lockstep.errors import InputError, LockstepError
from lockstep.feature import Feature
from lockstep.files import replacing
from lockstep.imports import import_path, resolve
from lockstep.keywords import MODULE_KEYWORDS
from lockstep.step.optimizer import SCHEDULES
from lockstep.storage.manifest import WEIGHTS, description_at, import_paths
from lockstep.storage.saved_model import manifest_in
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


def checked_arguments(path: Any, given: dict[str, Any], trust_code: bool) -> dict[str, Any]:
    """The keyword arguments for Lightning's `load_from_checkpoint`.

    It refuses a damaged file, and one that would run code that the user did not choose.

    Args:
        path: The checkpoint.
        given: The caller's own arguments, which replace the saved ones.
        trust_code: Check only for damage, and let it import from its own folder.
    """
    is_local = isinstance(path, str | os.PathLike) and "://" not in str(path)
    if trust_code:
        if is_local:
            check_intact(Path(path))
            allow_imports(Path(path))
        return given
    if not is_local:
        raise InputError("Only a checkpoint in a local file can be checked. Download it, or set trust_code=True.")
    _check_code(Path(path), given)
    return {"_instantiator": None} | given  # LightningCLI's instantiator would import what the file names


def _check_code(path: Path, given: Mapping[str, Any]) -> None:
    content = load_checkpoint(path)
    saved = content.get("hyper_parameters", {})
    # Lightning would also take arguments from the keys of its early releases, which Lockstep never writes.
    unusual = content.keys() & {"hparams", "module_arguments"} or content.get("hparams_name", "kwargs") != "kwargs"
    if unusual or "data" not in {*saved, *given}:
        raise InputError(f"{path} does not describe its model. Continue it with ckpt_path, or open its run's model/.")
    names = {key: str(saved[key]) for key in ("optimizer", "schedule") if key in saved and key not in given}
    if "data" not in given:
        names |= import_paths(manifest_in(saved["data"]))
    check_imports(names, path, trust_code=False)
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


def description_in(checkpoint: Mapping[str, Any], path: Path) -> Mapping[str, bytes]:
    """The files of `model/` without the weights: the checkpoint's copy, or else those of the run that `path` is in."""
    return checkpoint.get("hyper_parameters", {}).get("data") or description_at(path.resolve().parent.parent / "model")


def manifest_of_checkpoint(path: Path) -> dict[str, Any]:
    """The `tasks.json` of the checkpoint's model."""
    if not (description := description_in(load_checkpoint(path), path)):
        raise InputError(f"{path} does not describe its model. Leave it in its run's folder.")
    return manifest_in(description)


def model_of_checkpoint(path: Path, cache_dir: Path, trust_code: bool) -> Path:
    """A `model/` folder with the checkpoint's weights, for `init_from`. It is kept in `cache_dir`."""
    from lockstep.module import MultiTaskModule  # which imports this file

    check_imports(import_paths(manifest_of_checkpoint(path)), path, trust_code)
    with path.open("rb") as file:
        folder = cache_dir / "models" / hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if not (folder / WEIGHTS).exists():
        checkpoint = load_checkpoint(path)
        saved, description = checkpoint.get("hyper_parameters", {}), description_in(checkpoint, path)
        # These keys may change the weights' names. Those of `optim` would import what the file names.
        of_network = {name: saved[name] for name in saved if MODULE_KEYWORDS.get(name, "").startswith("model.")}
        module = MultiTaskModule(description, **of_network).to(next(iter(checkpoint["state_dict"].values())).dtype)
        module.network.load_weights(
            {key.removeprefix("network."): each for key, each in checkpoint["state_dict"].items()}
        )
        module.save(folder)
    return folder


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


def add_progress(checkpoint: dict[str, Any], module: Any, validated: bool) -> None:
    """Add where the run stands, which does not depend on the layout, and the state of the module's features."""
    checkpoint["format"] = FORMAT
    checkpoint["position"] = lightning_internals.position_of(module.trainer, validated)._asdict()
    checkpoint["features"] = {key: feature.state_dict() for key, feature in _by_key(module.features).items()}


def restore_progress(checkpoint: dict[str, Any], module: Any) -> lightning_internals.Position:
    """Make the `MultiTaskModule`'s Trainer and features continue from what `add_progress` wrote."""
    if checkpoint["format"] < FORMAT:
        registry.migrate("checkpoint", checkpoint, module)
    for key, feature in _by_key(module.features).items():
        if state := checkpoint.get("features", {}).get(key):
            feature.load_state_dict(state)
    position = lightning_internals.Position(**checkpoint["position"])
    checkpoint.pop("loops", None)
    lightning_internals.resume_at(module.trainer, position)
    return position


def _by_key(features: Sequence[Feature]) -> dict[str, Feature]:
    """Each feature under its class's name and its number among those of that class."""
    keyed, counts = {}, Counter[str]()
    for feature in features:
        name = type(feature).__name__
        counts[name] += 1
        keyed[f"{name} {counts[name]}"] = feature
    return keyed
