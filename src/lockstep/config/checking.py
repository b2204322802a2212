"""Turn the tree of settings into typed `Settings`, or into one message that names the key."""

import logging
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from lockstep.config.arguments import Arguments, escaped
from lockstep.config.composing import GROUPS, as_yaml, compose
from lockstep.errors import Exit, InputError, suggest
from lockstep.model.manifest import find_model, read_manifest
from lockstep.settings import Settings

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
    _read_shares(tree)
    if isinstance(tree["trainer"], dict):
        _adopt_lightning_spelling(tree, arguments.value("strategy.stage"))
    try:
        settings = schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(error, schema)) from None
    if not settings.tasks:
        raise InputError("There are no tasks. Choose some with task=.")
    for name in settings.tasks:
        if not re.fullmatch(r"\w[\w-]{0,63}", name):
            raise InputError(f"tasks.{name}: a task's name is up to 64 letters, digits, _ and -.")
    if settings.init_from:
        try:
            encoder = read_manifest(find_model(settings.init_from))["encoder"]
        except InputError as error:
            raise InputError(f"init_from: {error}") from None
        if (arguments.value("model") or arguments.value("model.encoder")) and settings.model.encoder != encoder:
            log.warning(f"init_from brings its own encoder, {encoder}, so {settings.model.encoder} is not used.")
        settings = settings.changed(model={"encoder": encoder})
    if arguments.show:
        print(as_yaml(settings.model_dump(mode="json")))
        raise Exit(0)
    return settings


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


def _read_shares(tree: dict[str, Any]) -> None:
    """`val: "0.1"` and `val: 10%` are shares, unless a file has that name."""
    if not (isinstance(tree["tasks"], dict) and isinstance(tree["data"], dict)):
        return
    for task in tree["tasks"].values():
        val = task.get("val") if isinstance(task, dict) else None
        found = isinstance(val, str) and re.fullmatch(r"\s*(\d*\.?\d+(?:[eE]-?\d+)?)\s*(%?)\s*", val)
        if found and not Path(str(tree["data"].get("root")), found[0]).expanduser().exists():
            task["val"] = float(Decimal(found[1]) / (100 if found[2] else 1))


def _adopt_lightning_spelling(tree: dict[str, Any], typed_stage: Any) -> None:
    if tree["trainer"].get("use_distributed_sampler") is False:
        del tree["trainer"]["use_distributed_sampler"]
    if (spelt := tree["trainer"].pop("strategy", None)) in (None, "auto"):
        return
    name, _, stage = str(spelt).removesuffix("_find_unused_parameters_true").partition("_stage_")
    if tree["strategy"]["name"] not in ("auto", name):
        raise InputError(f"strategy={tree['strategy']['name']} and trainer.strategy={spelt} differ. Give one.")
    if stage and typed_stage is not None and str(typed_stage) != stage:
        raise InputError(f"strategy.stage={typed_stage} and trainer.strategy={spelt} differ. Give one.")
    tree["strategy"] |= {"name": name} | ({"stage": stage} if stage else {})


def _explain(error: ValidationError, schema: type[BaseModel]) -> str:
    # A misspelt key also makes the right one missing, and the misspelling is the cause.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = problems[0]
    key, section = _locate(first["loc"], schema)
    if key in REFUSED:
        return f"{key} is not available: {REFUSED[key]}"
    if first["type"] == "extra_forbidden":
        known = [*section.model_fields, *(GROUPS if section is schema else ())]
        return f"{key} is not a setting. {suggest(first['loc'][-1], known)}"
    if first["type"] == "missing":
        return f"{key} is missing."
    if first["type"] == "value_error":
        return f"{key}: {first['msg'].removeprefix('Value error, ')}."
    reasons = [p["msg"] for p in problems if _locate(p["loc"], schema)[0] == key]
    wanted = dict.fromkeys(re.sub(r"^Input should be |, unable to .*| or instance of .*", "", each) for each in reasons)
    return f"{key} is {first['input']!r:.80}; it should be {', or '.join(wanted)}."


def _locate(location: tuple[int | str, ...], schema: type[BaseModel]) -> tuple[str, type[BaseModel]]:
    """The dotted key of an error, without the names of a union's members, and the section that it is in."""
    parts, node, section = [], schema, schema
    for part in location:
        if get_origin(node) is dict:
            node = get_args(node)[1]
        elif isinstance(node, type) and issubclass(node, BaseModel):
            section, field = node, node.model_fields.get(str(part))
            node = field.annotation if field else None  # type: ignore[assignment]
        else:
            break
        parts.append(str(part))
    return ".".join(parts), section
