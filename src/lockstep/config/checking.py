"""Turn the tree of settings into typed `Settings`, or into one message that names the key."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lockstep.config.arguments import Arguments
from lockstep.config.composing import as_yaml, compose
from lockstep.config.folders import GROUPS
from lockstep.config.verbatim import escaped
from lockstep.errors import Exit, InputError
from lockstep.schema import check_task_names, validated
from lockstep.settings import Settings
from lockstep.storage.manifest import find_model, read_manifest
from lockstep.tasks.spec import with_inherited_keys

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)

REFUSED = {
    "trainer.accumulate_grad_batches": "set data.micro_batch_size instead; accumulation follows from it.",
    "trainer.use_distributed_sampler": "Lockstep splits each batch itself, and a sampler would split it again.",
    "trainer.fast_dev_run": "use debug=fast instead.",
    "trainer.max_time": "send SIGTERM instead, as `timeout` does; the run saves and can continue.",
    "trainer.default_root_dir": "set run_dir instead.",
}


def settings_from(arguments: Arguments, schema: type[S], base: dict[str, Any] | None = None) -> S:
    """The checked settings of a command. With `--cfg`, this prints them and ends the command.

    Args:
        arguments: the command line.
        schema: `Settings`, or the command's subclass of it.
        base: settings that replace the chosen tasks, and lie between the files and the typed values.
    """
    return checked(compose(arguments, base), arguments, schema)


def checked(tree: dict[str, Any], arguments: Arguments, schema: type[S]) -> S:
    """As `settings_from`, for a tree that is composed already."""
    if isinstance(tree["tasks"], dict):
        tree["tasks"] = with_inherited_keys(tree["tasks"])
    if isinstance(tree["trainer"], dict):
        _adopt_lightning_spelling(tree, arguments.value("strategy.stage"))
    settings = validated(schema, tree, refused=REFUSED, groups=GROUPS)
    if not settings.tasks:
        raise InputError("There are no tasks. Choose some with task=.")
    check_task_names(settings.tasks)
    if settings.init_from:
        try:
            encoder = _encoder_of(settings.init_from)
        except InputError as error:
            raise InputError(f"init_from: {error}") from None
        if (arguments.value("model") or arguments.value("model.encoder")) and settings.model.encoder != encoder:
            log.warning(f"init_from brings its own encoder, {encoder}, so {settings.model.encoder} is not used.")
        settings = settings.changed(model={"encoder": encoder})
    if arguments.show:
        print(as_yaml(settings.model_dump(mode="json")))
        raise Exit(0)
    return settings


def _encoder_of(path: Path) -> str:
    """The encoder's name in a run, a model or a checkpoint."""
    if not path.is_file():
        return read_manifest(find_model(path))["encoder"]
    from lockstep.storage.checkpoints import manifest_of_checkpoint  # which imports torch

    return manifest_of_checkpoint(path)["encoder"]


def settings_of(tasks: Mapping[str, Any] | str | Path | Sequence[str | Path] | None = None, **keys: Any) -> Settings:
    """The settings that the command line would give, from Python values. Text stays as it is: `${…}` is not resolved.

    Args:
        tasks: each task's name and keys; or a task file's name or path, or a list of them, as for `task=`;
            or None for the tasks of the experiment, or else the default ones.
        keys: the top-level keys of `conf/train.yaml`. A string picks a group's option, as in `model="tiny"`, and a
            mapping is merged into its section, as in `trainer={"max_steps": 5}`. A dotted key sets one value.
    """
    if tasks is not None and "task" in keys:
        raise InputError("Both tasks and task are given. Give one.")
    defined = isinstance(tasks, Mapping)
    if tasks is not None:
        keys["task"] = [] if defined else tasks
    values: dict[str, Any] = {}
    for key, value in keys.items():
        if isinstance(value, Mapping) and key != "task":
            values |= {f"{key}.{name}": escaped(each) for name, each in value.items()}
        elif key in GROUPS:
            values[key] = list(value) if isinstance(value, tuple) else value
        else:
            values[key] = escaped(value)
    return settings_from(Arguments(values=values), Settings, {"tasks": tasks} if defined else None)


def _adopt_lightning_spelling(tree: dict[str, Any], typed_stage: Any) -> None:
    """`trainer.strategy=deepspeed_stage_1` is `strategy=deepspeed strategy.stage=1`."""
    if tree["trainer"].get("use_distributed_sampler") is False:
        del tree["trainer"]["use_distributed_sampler"]
    if (spelt := tree["trainer"].pop("strategy", None)) in (None, "auto"):
        return
    name, _, stage = str(spelt).removesuffix("_find_unused_parameters_true").partition("_stage_")
    if tree["strategy"]["name"] not in ("auto", name):
        raise InputError(f"strategy={tree['strategy']['name']} and trainer.strategy={spelt} differ. Give one.")
    if stage and typed_stage is not None and str(typed_stage) != stage:
        raise InputError(f"strategy.stage={typed_stage} and trainer.strategy={spelt} differ. Give one.")
    tree["strategy"]["name"] = name
    if stage:
        tree["strategy"]["stage"] = stage
