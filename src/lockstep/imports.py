"""Find a user's own class or function by its import path."""

import inspect
import json
import os
import pkgutil
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from lockstep import registry
from lockstep.errors import InputError, suggest


def resolve(name: str, built_in: Mapping[str, str], key: str) -> Any:
    """Import `name`, which is one of `built_in` or a dotted path. `key` is the setting that gave it."""
    if name not in built_in and "." not in name and ":" not in name:
        raise InputError(f"{key}: {name!r} is unknown. {suggest(name, built_in)}{registry.note_on_missing()}")
    try:
        return pkgutil.resolve_name(built_in.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key}: cannot import {name!r}: {error}") from None


def import_path(thing: Any) -> str:
    """The name that `resolve` takes for a class or a function. A name stays as it is."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return thing if isinstance(thing, str) else f"{named.__module__}.{named.__qualname__}"


def as_target(instance: Any) -> dict[str, Any]:
    """An object as `conf/` would give it: its class as `_target_`, and the arguments that it keeps as attributes."""
    names = inspect.signature(type(instance)).parameters
    arguments = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return {"_target_": import_path(instance)} | json.loads(json.dumps(arguments, default=_plain))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, os.PathLike) else import_path(value)


def require_extra(extra: str, *modules: str) -> None:
    """Say how to install the optional part `extra`, if any of its `modules` is missing."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(f"This needs {', '.join(missing)}. In Lockstep's folder, run: pip install '.[{extra}]'")
