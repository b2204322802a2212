"""All that is needed to open what earlier releases saved. `tests/stored/` has an example of each format."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from lockstep.keywords import MODULE_KEYWORDS
from lockstep.settings import EPOCHS, HIDDEN, Settings, flattened

log = logging.getLogger(__name__)

# Under a user's own Trainer, release 2 recorded a part of the identity, by these names.
OWN_TRAINER_KEYS = MODULE_KEYWORDS | {"batch_size": "data.batch_size", "gradient_clip_val": "trainer.gradient_clip_val"}
PROTOTYPES = ".options.prototypes"  # the end of that option's key, in an identity


def _moved(path: str) -> str:
    """A checkpoint names its schedule by import path, and the shipped ones have moved."""
    return path.replace("lockstep.model.optimizer.", "lockstep.step.optimizer.")


def _is_from_release_2(identity: Mapping[str, Any]) -> bool:
    """Or from release 1. Both split, cut and read rows by other defaults, which the task key `release` brings back."""
    return "tasks" in identity and "data.split_seed" not in identity


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """The content of a model's `tasks.json`, in today's format."""
    if manifest["format"] == 1:
        for task in manifest["tasks"].values():
            task["spec"]["release"] = 2
    return manifest | {"format": 2}


def upgraded_arguments(saved: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `MultiTaskModule` in today's terms. They may come from a checkpoint."""
    return {name: _moved(value) if isinstance(value, str) else value for name, value in saved.items()}


def upgraded_identity(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """`recorded` in today's terms, and as JSON gives it back. What it could not record is taken from `now`."""
    text = _moved(json.dumps(dict(recorded)))
    # Release 1 recorded the labels `true` and `false` as "True" and "False".
    identity = json.loads(re.sub(r'(?<=[".])(True|False)"', lambda found: found[0].lower(), text))
    if _is_from_release_2(identity):
        identity |= {f"tasks.{name}.release": 2 for name in identity["tasks"] if f"tasks.{name}.kind" in now}
        # The recipe for MRPC names the label that was the default then.
        identity = {key: value for key, value in now.items() if key.endswith(".options.positive")} | identity
    if "prototypes" not in identity:  # its release had none, so `as_begun` has turned them off
        turned_off = {key: False for key, value in now.items() if key.endswith(PROTOTYPES) and value is False}
        identity |= turned_off | {"prototypes": ""}
    if "optimizer_args" not in identity:
        return identity
    arguments = flattened(identity.pop("optimizer_args"), "optim.")
    renamed = {OWN_TRAINER_KEYS.get(key, key): value for key, value in identity.items()}
    known = {key: value for key, value in renamed.items() if key in now or key.startswith("content of ")}
    return upgraded_identity(now, now) | known | arguments


def as_begun(settings: Settings, begun: Mapping[str, Any]) -> Settings:
    """`settings`, with the defaults of the release that began the run whose identity is `begun`."""
    earlier_tasks = [name for name in settings.tasks if _is_from_release_2(begun) or begun.get(f"tasks.{name}.release")]
    if earlier_tasks:
        log.info("This run began with the defaults of release 2, and continues with them.")
        settings = settings.changed(tasks={name: {"release": 2} for name in earlier_tasks})
        if settings.optim.lr == "auto":
            settings = settings.changed(optim={"lr": begun.get("optim.lr", begun.get("lr"))})
        if settings.data.max_length is None:  # a recipe may have set it then
            settings = settings.changed(data={"max_length": begun.get("data.max_length")})
    if settings.trainer.max_epochs == "auto" and begun.get("trainer.max_epochs") == EPOCHS:
        settings = settings.changed(trainer={"max_epochs": EPOCHS})
    for name, spec in settings.tasks.items():
        began_without = (begun and "prototypes" not in begun) or begun.get(f"tasks.{name}{PROTOTYPES}") is False
        if began_without and spec.kind == "classification" and not spec.release and "prototypes" not in spec.options:
            settings = settings.changed(tasks={name: {"options": {"prototypes": False}}})
    if settings.model.dropout == HIDDEN and begun.get("model.dropout", HIDDEN) is None:
        log.info("This run began with model.dropout=null, and continues with it.")
        settings = settings.changed(model={"dropout": None})
    if begun.get("exact") and "model.kernels" not in begun and settings.model.kernels == "auto":
        log.info("This exact run began with torch's kernels, and continues with them.")
        settings = settings.changed(model={"kernels": "torch"})
    return settings


def continue_as_begun(module: Any, begun: Mapping[str, Any]) -> None:
    """As `as_begun`, under a user's own Trainer, where the `MultiTaskModule` and its data have been built already."""
    data = module.data
    settings = as_begun(data.settings, begun)
    with_prototypes = [name for name, task in data.tasks.items() if task.survey.prototypes]
    changed = {name: spec for name, spec in settings.tasks.items() if spec != data.settings.tasks[name]}
    if not any(spec.release or name in with_prototypes for name, spec in changed.items()):
        return
    data.read(settings)
    module.network.tasks |= data.tasks
    if without := {name: data.tasks[name] for name in with_prototypes if not data.tasks[name].survey.prototypes}:
        from lockstep.storage.initial_weights import new_network  # a manifest is read without torch

        network = new_network(data.pretrained, without, module.seed, module.settings.model.dropout, data.init_from)
        for name in without:
            module.network.take_head(name, network)
    if module.optimization.settings.lr == "auto" and data.settings.optim.lr != "auto":
        module.hparams["lr"] = module.optimization.lr = data.settings.optim.lr
    module.check(module.trainer, data)


def begun_by(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """As much of an identity as `continue_as_begun` needs, from a checkpoint, which may have none."""
    saved = checkpoint.get("hyper_parameters", {})
    if "data" not in saved:
        return {}
    tasks = upgraded_manifest(json.loads(saved["data"]["tasks.json"]))["tasks"]
    begun = {"lr": saved["lr"], "prototypes": ""}
    for name, task in tasks.items():
        begun[f"tasks.{name}.release"] = task["spec"].get("release")
        if "prototypes" not in task["survey"] or task["spec"].get("options", {}).get("prototypes") is False:
            begun[f"tasks.{name}{PROTOTYPES}"] = False
    return begun


def upgrade_format_1(checkpoint: dict[str, Any], module: Any) -> None:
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
    optimizer = module.optimization.build(module.network)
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
    import torch  # a manifest is read without it

    checkpoint["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if state}
    for callback in early_stoppers:
        if callback.monitor == "val/score" and patience["best"] is not None:
            best = torch.tensor(patience["best"], dtype=torch.float64)
            waited = {"best_score": best, "wait_count": patience["waited"]}
            checkpoint["callbacks"][callback.state_key] = callback.state_dict() | waited
