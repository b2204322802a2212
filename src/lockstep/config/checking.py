"""Turn Hydra's config into typed `Settings`, or into one message that names the key."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lockstep.config.arguments import GROUPS, Arguments, quoted
from lockstep.config.composing import as_yaml, composed
from lockstep.config.resolvers import escaped
from lockstep.config.task_files import check_task_files
from lockstep.credentials import SECTIONS, concealed, refuse_secrets
from lockstep.errors import Exit, InputError
from lockstep.schema import check_task_names, validated
from lockstep.settings import Settings
from lockstep.storage.manifest import find_model, read_manifest
from lockstep.tasks.spec import with_inherited_keys

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)

SWEEP_GROUPS = ("cluster", "hparams_search")
REFUSED = {
    "trainer.accumulate_grad_batches": "set data.micro_batch_size instead; accumulation follows from it.",
    "trainer.use_distributed_sampler": "Lockstep splits each batch itself, and a sampler would split it again.",
    "trainer.fast_dev_run": "use debug=fast instead.",
    "trainer.max_time": "send SIGTERM instead, as `timeout` does; the run saves and can continue.",
    "trainer.default_root_dir": "set run_dir instead.",
}


def settings_from(arguments: Arguments, schema: type[S], base: dict[str, Any] | None = None) -> S:
    """The checked settings of a command other than `train`. With `--cfg`, this prints them and ends the command.

    Args:
        arguments: the command line.
        schema: `Settings`, or the command's subclass of it.
        base: settings that replace the chosen tasks, and lie between the files and the typed values.
    """
    unused = [key for key, _ in arguments.changes() if key.startswith("hydra") and key != "hydra.searchpath"]
    unused += [key for key in SWEEP_GROUPS if arguments.value(key)]
    if unused := unused + [flag for flag in arguments.flags if flag not in ("--cfg", "job")]:
        raise InputError(f"{unused[0]}: only the command `train` takes this.")
    with composed(arguments, base) as config:
        if config.hydra.mode == RunMode.MULTIRUN:
            log.warning("hydra.mode has no effect: only the command `train` runs sweeps and submits jobs.")
        settings = checked(config, config.hydra, schema, trains=base is None)
    if arguments.flags:
        print(as_yaml(settings.model_dump(mode="json")))
        raise Exit(0)
    return settings


def checked(config: DictConfig, hydra: DictConfig, schema: type[S], trains: bool = True) -> S:
    """The settings in a config that Hydra has composed. `hydra` is its section of that name."""
    check_task_files(config, hydra)
    refuse_secrets({"hydra.job.env_set": OmegaConf.to_container(hydra.job.env_set)})
    words: Any = OmegaConf.to_container(hydra.overrides.task)
    return _validated(config, dict(Arguments(tuple(words)).changes()), schema, trains)


def _validated(config: DictConfig, typed: Mapping[str, Any], schema: type[S], trains: bool = True) -> S:
    """`typed` has the values that the user gave, by dotted key."""
    try:
        own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        _keep_question_marks(own)
        tree: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    tree |= {key: concealed(key, tree[key]) for key in SECTIONS if key in tree}
    if trains:
        refuse_secrets(tree)
    if isinstance(tree["tasks"], dict):
        tree["tasks"] = with_inherited_keys(tree["tasks"])
    if isinstance(tree["trainer"], dict):
        _adopt_lightning_spelling(tree, typed.get("strategy.stage"))
    settings = validated(schema, tree, refused=REFUSED, groups=GROUPS)
    if not settings.tasks:
        raise InputError("There are no tasks. Choose some with task=.")
    check_task_names(settings.tasks)
    has_policy = typed.get("mixing") or settings.mixing.policy != "temperature"
    if has_policy and all(task.prob is not None for task in settings.tasks.values()):
        log.warning("every task gives its prob, so the choice of mixing has no effect.")
    if settings.init_from:
        try:
            encoder = _encoder_of(settings.init_from)
        except InputError as error:
            raise InputError(f"init_from: {error}") from None
        if (typed.get("model") or typed.get("model.encoder")) and settings.model.encoder != encoder:
            log.warning(f"init_from brings its own encoder, {encoder}, so {settings.model.encoder} is not used.")
        settings = settings.changed(model={"encoder": encoder})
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
    if tasks is not None:
        keys["task"] = [] if isinstance(tasks, Mapping) else tasks
    words: list[str] = []
    values: dict[str, Any] = {}
    for key, value in keys.items():
        if key.startswith("hydra") or (key in SWEEP_GROUPS and value):
            raise InputError(f"{key}: only the command `train` takes this.")
        if isinstance(value, Mapping):
            values |= {f"{key}.{name}": each for name, each in value.items()}
        elif key in GROUPS:
            words.append(f"{key}={_as_options(value)}")
        else:
            values[key] = value
    if "mixing.policy" in values and not isinstance(keys.get("mixing"), str):
        words.append("mixing=custom")
    with composed(Arguments(tuple(words))) as config:
        check_task_files(config, config.hydra)
        if isinstance(tasks, Mapping):
            OmegaConf.update(config, "tasks", escaped(tasks), merge=False, force_add=True)
        for key, value in values.items():
            OmegaConf.update(config, key, escaped(value), force_add=True)
        return _validated(config, keys | values, Settings)


def _as_options(choice: Any) -> str:
    """A group's option, or a list of them, as the value of an override."""
    if isinstance(choice, list | tuple):
        return f"[{','.join(map(quoted, choice))}]"
    return "null" if choice is None else quoted(choice)


def _keep_question_marks(config: DictConfig) -> None:
    """Among a task's labels `???` is text, and not OmegaConf's mark for a missing value."""
    tasks: Any = OmegaConf.to_container(config.tasks) if isinstance(config.tasks, DictConfig) else {}
    for name, task in tasks.items():
        for key in ("labels", "skip_labels"):
            if isinstance(task, dict) and isinstance(task.get(key), list) and "???" in task[key]:
                config.tasks[name][key][task[key].index("???")] = escaped("???")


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
