"""Find a user's own class or function by its import path."""

import pkgutil
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from lockstep.errors import InputError, suggest


def resolve(name: str, built_in: Mapping[str, str], key: str) -> Any:
    """Import `name`, which is one of `built_in` or a dotted path. `key` is the setting that gave it."""
    if name not in built_in and "." not in name and ":" not in name:
        raise InputError(f"{key}: {name!r} is unknown. {suggest(name, built_in)}")
    try:
        return pkgutil.resolve_name(built_in.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key}: cannot import {name!r}: {error}") from None


def import_path(thing: Any) -> str:
    """The name that `resolve` takes for a class or a function. A name stays as it is."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return thing if isinstance(thing, str) else f"{named.__module__}.{named.__qualname__}"


def require_extra(extra: str, *modules: str) -> None:
    """Say how to install the optional part `extra`, if any of its `modules` is missing."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(f"This needs {', '.join(missing)}. In Lockstep's folder, run: pip install '.[{extra}]'")
