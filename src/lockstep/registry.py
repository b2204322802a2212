"""Finds code by name: the add-ons, and a user's own classes and functions.

Nothing else in the template names an add-on, so any of them, or all of `addons/`, can be deleted.

An add-on is a folder in `addons/` with an `addon.toml`, which says what it brings without importing it:

    summary = "what it is for"
    needs = ["other"]       # add-ons that it imports. Without one of them, this one is off.
    after = ["another"]     # add-ons whose feature and hooks come before its own, if they are there

    [kinds]
    spans = "task:Spans"    # a name, and a `module:attribute` in the add-on's folder

`docs/extending.md` lists the tables.
"""

import fnmatch
import importlib
import inspect
import json
import os
import pkgutil
import tomllib
from collections.abc import Collection, Mapping
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from lockstep.errors import InputError, suggest

C = TypeVar("C", bound=type)

FOLDER = Path(__file__).with_name("addons")


# Add-ons


@cache
def _manifests() -> dict[str, dict[str, Any]]:
    """The `addon.toml` of each folder, after those that it `needs` or comes `after`."""
    found = {file.parent.name: tomllib.loads(file.read_text()) for file in sorted(FOLDER.glob("*/addon.toml"))}
    earlier = {name: [*manifest.get("needs", ()), *manifest.get("after", ())] for name, manifest in found.items()}
    return {name: found[name] for name in TopologicalSorter(earlier).static_order() if name in found}


@cache
def addons() -> dict[str, dict[str, Any]]:
    """The manifests of the add-ons that have all that they need, by name."""
    usable: dict[str, dict[str, Any]] = {}
    for name, manifest in _manifests().items():
        if usable.keys() >= set(manifest.get("needs", ())):
            usable[name] = manifest
    return usable


def note_on_missing(asked_for: str = "") -> str:
    """A sentence to end an error about an unknown name, if a deleted add-on may be the cause."""
    if not _manifests():
        return f" If it belongs to one of the add-ons that the README lists, put that back in {FOLDER}."
    off = {name: manifest for name, manifest in _manifests().items() if name not in addons()}
    deleted = ", ".join(sorted({need for each in off.values() for need in each["needs"]} - _manifests().keys()))
    for name, manifest in off.items():
        if asked_for == name or any(isinstance(table, dict) and asked_for in table for table in manifest.values()):
            return f" The add-on {name} is off without {min(set(manifest['needs']) - addons().keys())}."
    return f" The add-ons that need {deleted} are off." if off else ""


def _path_in(addon: str, target: str) -> str:
    """The whole import path of a manifest's `module:attribute`."""
    return f"{__package__}.addons.{addon}.{target}"


def entries(table: str) -> dict[str, str]:
    """The import path of each name in all manifests' `table`, such as "kinds"."""
    return {
        key: _path_in(name, target)
        for name, manifest in addons().items()
        for key, target in manifest.get(table, {}).items()
    }


def all_of(table: str, key: str, changed: Collection[str] = ()) -> list[Any]:
    """What each add-on gives for `key` in its `table`, imported.

    A table with a list `when` counts only if one of those settings is among the `changed` ones.
    """
    found = []
    for name, manifest in addons().items():
        own = manifest.get(table, {})
        if key in own and ("when" not in own or any(fnmatch.filter(changed, each) for each in own["when"])):
            found.append(pkgutil.resolve_name(_path_in(name, own[key])))
    return found


def migrate(what: str, saved: Any, *context: Any) -> Any:
    """`saved`, which an earlier release wrote, in today's form. `what` is its key in `[migrations]`."""
    if not (migrations := all_of("migrations", what)):
        raise InputError(f"This {what} is from an earlier Lockstep, and the add-on that reads those is missing.")
    return migrations[0](saved, *context)


def subfolders(name: str) -> list[Path]:
    """The add-ons' folders of this name, such as "conf"."""
    return [folder for addon in addons() if (folder := FOLDER / addon / name).is_dir()]


def extensible(cls: C) -> C:
    """A class decorator. Add-ons add fields and methods to the class, with a mixin under its name in `[extends]`."""
    if not (mixins := all_of("extends", cls.__qualname__)):
        return cls
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls)(cls.__name__, (*reversed(mixins), cls), names)


# Import paths


def resolve(name: str, built_in: Mapping[str, str], key: str) -> Any:
    """Import `name`, which is one of `built_in` or a dotted path. `key` is the setting that gave it."""
    if name not in built_in and "." not in name and ":" not in name:
        raise InputError(f"{key}: {name!r} is unknown. {suggest(name, built_in)}{note_on_missing(name)}")
    path = built_in.get(name, name)
    try:
        try:
            return pkgutil.resolve_name(path)
        except AttributeError:  # `resolve_name` takes a submodule whose own imports fail for a missing attribute
            if ":" not in path and find_spec(module := path.rpartition(".")[0]):
                importlib.import_module(module)
            raise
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
