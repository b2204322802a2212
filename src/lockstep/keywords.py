"""The keyword arguments of the two Lightning classes. Each is a setting under a short name."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic.fields import FieldInfo

from lockstep import registry
from lockstep.errors import InputError, suggest
from lockstep.imports import import_path
from lockstep.schema import SAVED, Section, validated
from lockstep.settings import Data, Optim, Settings, flattened, merged
from lockstep.tasks.spec import TaskSpec

C = TypeVar("C", bound=type)
Keywords = Mapping[str, str]  # an argument's name -> the setting's dotted key


def _of_addons(of_class: str) -> Keywords:
    tables = (manifest.get("keywords", {}).get(of_class, {}) for manifest in registry.addons().values())
    return {name: key for table in tables for name, key in table.items()}


DATA_KEYWORDS = {
    **{name: f"data.{name}" for name in Data.model_fields},
    **{name: name for name in ("seed", "exact", "init_from", "trust_code")},
    **_of_addons("data"),
}
MODULE_KEYWORDS = {
    "optimizer": "optim._target_",
    **{name: f"optim.{name}" for name in Optim.model_fields if name not in ("target", "betas", "eps")},
    **{
        name: f"model.{name}"
        for name in ("dropout", "freeze", "gradient_checkpointing", "packed", "attention", "compile")
    },
    **_of_addons("module"),
}


def as_tree(keywords: Keywords, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` as nested settings."""
    tree: dict[str, Any] = {}
    for name, value in arguments.items():
        if name not in keywords:
            raise InputError(f"{name} is not an argument of this class. {suggest(name, keywords)}")
        *sections, key = keywords[name].split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[key] = value
    return tree


def with_changes(settings: Settings, tree: Mapping[str, Any], context: Any = None) -> Settings:
    """`settings` with the values in `tree`, or an `InputError` that names the first wrong one."""
    given = settings.model_dump(exclude_unset=True, include=set(Settings.model_fields))
    return validated(Settings, merged(given, tree), context=context)


def module_settings(settings: Settings, arguments: Mapping[str, Any], saved: bool = False) -> Settings:
    """`settings` with the arguments of `MultiTaskModule`. If they are `saved` ones, some may have no effect."""
    named = {name: value for name, value in arguments.items() if name != "optimizer_args"}
    for name in named.keys() & {"optimizer", "schedule"}:
        named[name] = import_path(named[name])
    tree = merged({"optim": dict(arguments["optimizer_args"] or {})}, as_tree(MODULE_KEYWORDS, named))
    return with_changes(settings, tree, SAVED if saved else None)


def module_arguments(settings: Settings) -> dict[str, Any]:
    """The arguments of `MultiTaskModule` that give `settings`."""
    values = flattened(settings.model_dump(exclude={"tasks"}))
    return {name: values[key] for name, key in MODULE_KEYWORDS.items()} | {"optimizer_args": settings.optim.arguments}


def all_fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Each setting's dotted key and declaration."""
    for name, field in section.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Section):
            yield from all_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field


def default_of(key: str) -> Any:
    """The default of the setting with this dotted key, as JSON gives it back. None if it has none."""
    section, *rest = key.split(".")
    field = TaskSpec.model_fields.get(rest[1]) if section == "tasks" and len(rest) == 2 else _FIELDS.get(key)
    if field is None or field.is_required():
        return None
    return json.loads(json.dumps(field.get_default(call_default_factory=True), default=str))


_FIELDS = dict(all_fields())


def listing(keywords: Keywords) -> Callable[[C], C]:
    """A decorator that adds `keywords` to a class's docstring, with their defaults and their help."""

    def add_to(cls: C) -> C:
        fields = dict(all_fields())
        lines = [
            f"    {name}={fields[key].default!r}: {fields[key].description} ({key})" for name, key in keywords.items()
        ]
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Settings:", *lines])
        return cls

    return add_to
