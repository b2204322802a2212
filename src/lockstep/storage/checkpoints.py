"""Checkpoints, and how a run resumes from one.

A checkpoint has Lightning's usual content, in plain tensors and containers, and the same under every strategy. A
resumed run goes on with what it decided when it began, so that a change of a default cannot change its result.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import pickle
import shutil
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import lightning
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lockstep import registry
from lockstep.distributed import lightning_internals
from lockstep.errors import InputError, LockstepError
from lockstep.feature import Feature
from lockstep.files import replacing
from lockstep.registry import import_path, resolve
from lockstep.settings import MODULE_KEYWORDS, Settings, as_tree, default_of
from lockstep.step.optimizer import SCHEDULES
from lockstep.storage.identity import DEFAULTS, Identity, in_todays_terms
from lockstep.storage.initial_weights import new_network
from lockstep.storage.manifest import WEIGHTS, allow_imports, check_imports, description_at, import_paths, is_installed
from lockstep.storage.saved_model import manifest_in
from lockstep.tasks.base import Task
from lockstep.tasks.labels import Survey, folded

if TYPE_CHECKING:
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.module import MultiTaskModule

log = logging.getLogger(__name__)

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
        weights = {key.removeprefix("network."): each for key, each in checkpoint["state_dict"].items()}
        if lacking := dict(module.network.named_parameters()).keys() - weights.keys():
            raise InputError(f"{path} has no {min(lacking)}. If an add-on changed its network, put that back.")
        module.network.load_weights(weights)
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


# Resuming


class Begun(NamedTuple):
    """What an earlier start of a run has recorded.

    Attributes:
        identity: As it was recorded.
        tasks: Their part of `tasks.json`.
        config: The encoder's `config.json`.
        checkpoint: Where its weights are.
    """

    identity: Identity
    tasks: dict[str, Any]
    config: dict[str, Any]
    checkpoint: Path

    @classmethod
    def of(cls, identity: Identity, description: Mapping[str, bytes], checkpoint: Path) -> Begun:
        if not description:
            is_earlier = identity and DEFAULTS not in identity
            tasks = registry.migrate("run without a model", identity) if is_earlier else {}
            return cls(identity, tasks, {}, checkpoint)
        return cls(identity, manifest_in(description)["tasks"], json.loads(description["config.json"]), checkpoint)

    def decided(self, name: str, kind: str) -> dict[str, Any] | None:
        task = self.tasks.get(name)
        return task["decided"] if task and task["spec"]["kind"] == kind else None


def begun_by(checkpoint: Mapping[str, Any], path: Path) -> Begun:
    """A checkpoint of the user's own `Trainer` may have no identity."""
    return Begun.of(checkpoint.get("identity") or {}, description_in(checkpoint, path), path)


def with_begun_defaults(settings: Settings, begun: Begun) -> Settings:
    """`settings`, with the run's own value for each key that was and is left to its default, or is left to the GPU."""
    asked = settings.decisive()
    then = in_todays_terms(begun.identity, asked)
    changes = {key: then[key] for key in settings.left_to_the_gpu() if key in then}
    for key in then.get(DEFAULTS, ()):
        is_asked_for = key in asked or (key.startswith("tasks.") and key.split(".")[1] in settings.tasks)
        # A setting that the run never recorded may now be `auto` because a recipe says so.
        is_left_open = asked.get(key) == default_of(key) or (asked.get(key) == "auto" and key not in begun.identity)
        if is_asked_for and is_left_open and asked.get(key) != then[key]:
            changes[key] = then[key]
    for key, value in changes.items():
        if key != "optim.lr":  # its default is no number, so it always differs
            log.info(f"This run began with {key}={json.dumps(value)}, and continues with it.")
    return settings.changed(**as_tree({key: key for key in changes}, changes)) if changes else settings


def check_same_rows(begun: Begun, data: MultiTaskDataModule) -> None:
    """Refuse to continue a run on files that have not changed, and yet are read differently."""
    remedy = (
        f"Nothing was changed. To train on from its weights, give init_from={begun.checkpoint} and another run_dir."
    )
    for name in data.settings.tasks.keys() & begun.tasks.keys():
        task, record = data.tasks[name], begun.tasks[name]
        if isinstance(task.spec.val, float) and not record["decided"]["held_out"]:
            raise task.error("val", f"{begun.checkpoint} needs its run's model/ folder, which says what was held out.")
        if "survey" not in record:
            continue
        then, now = Survey(**record["survey"]), task.survey
        if data.splits["train"][name].docs.has_content(then.fingerprint):
            before, after = _what_was_read(then, record["labels"]), _what_was_read(now, task.labels)
            if before != after:
                raise task.error(
                    "train",
                    "it is unchanged, but now gives other rows or labels than the run began with "
                    f"({now.rows:,} rows and {len(task.labels):,} labels, against {then.rows:,} and "
                    f"{len(record['labels']):,}), so the run cannot continue. {remedy}",
                )


def _what_was_read(survey: Survey, labels: list[str]) -> tuple[Any, ...]:
    means = [f"{mean:.9g}" for mean in survey.means]
    return survey.rows, survey.skipped, list(map(folded, labels)), sorted(survey.counts.values()), means


def continue_as_begun(module: MultiTaskModule, begun: Begun | None) -> None:
    """For the user's own Trainer, whose module and data were built before it was known that they resume a run."""
    data = module.data
    if begun is None or data.begun is not None:
        return
    data.begun = begun
    settings, built = with_begun_defaults(data.settings, begun), dict(data.tasks)
    if module.optimization.settings.lr == "auto" and settings.optim.lr != "auto":
        module.hparams["lr"] = module.optimization.lr = settings.optim.lr
    same_settings = (settings.data, settings.tasks) == (data.settings.data, data.settings.tasks)
    if not (same_settings and all(_has_decided(built[name], begun) for name in settings.tasks)):
        started = module.features if hasattr(module, "reducer") else None
        data.read(settings)
        for task in data.tasks.values():
            module.network.take_task(task)
        if others := {
            name: data.tasks[name] for name in settings.tasks if _needs_other_head(data.tasks[name], built[name])
        }:
            network = new_network(data.pretrained, others, module.seed, module.settings.model.dropout, data.init_from)
            for name in others:
                module.network.take_head(name, network)
        module.check(module.trainer, data)
        for feature in module.features:
            if started is not None and feature not in started:
                feature.start(module)


def _has_decided(task: Task, begun: Begun) -> bool:
    """Whether `task` has made each choice as the run did."""
    own = json.loads(json.dumps(asdict(task.decided) | {"metric": task.metric}))

    def agrees(then: Any, now: Any) -> bool:
        if isinstance(then, dict) and isinstance(now, dict) and then:
            return all(agrees(value, now[key]) for key, value in then.items() if key in now)
        return then is None or then == now or not (then or now)

    recorded = begun.decided(task.name, task.spec.kind)
    unrecorded = recorded and any(value is not None and key not in recorded for key, value in own.items())
    return not unrecorded and agrees(recorded, own)


def _needs_other_head(task: Task, built: Task) -> bool:
    """Whether the head that was built for `built` does not suit `task`."""
    then, now = task.decided, built.decided
    return (
        task.outputs != built.outputs
        or bool(then.prototypes) != bool(now.prototypes)
        or then.pooling not in (None, now.pooling)
        or (then.pretrained_output is not None and then.pretrained_output != bool(now.pretrained_output))
    )
