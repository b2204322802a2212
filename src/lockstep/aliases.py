"""Old import paths. Code that was written for an earlier release keeps working through this table."""

import importlib
import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Old module -> the modules that now hold its names, and its renamed names. A package's submodules follow it.
MOVED = {
    "commands.arguments": ["config.arguments"],
    "commands.assembly": ["training", "training:build as assemble"],
    "commands.checking": ["config.checking"],
    "commands.config": ["config.composing"],
    "commands.training": ["training"],
    "data.batch": ["tasks.batch"],
    "data.limits": ["readers.limits"],
    "data.module": ["data.loading"],
    "data.readers": ["readers"],
    "data.rows": ["readers.rows"],
    "data.sources": ["readers.sources"],
    "model.predictor": ["serving.predictor"],
    "model.scoring": ["model.scoreboard", "model.selection", "model.inference"],
    "runtime": ["distributed"],
    "runtime.checkpoints": ["checkpoints"],
    "runtime.layout": ["distributed.layout", "placement"],
    "runtime.run_folder": ["run_folder"],
}


def _targets(name: str) -> list[str]:
    package, _, old = name.partition(".")
    parent, _, leaf = old.rpartition(".")
    found = MOVED.get(old) or [f"{new}.{leaf}" for new in MOVED.get(parent, [])]
    return found if package == "lockstep" else []


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _targets(name) else None

    def exec_module(self, module: ModuleType) -> None:
        targets = _targets(module.__name__)
        if len(targets) == 1:  # the same object, so that patching either patches both
            sys.modules[module.__name__] = importlib.import_module(f"lockstep.{targets[0]}")
            return
        for target in targets:
            new, _, old_name = target.partition(" as ")
            found = pkgutil.resolve_name(f"lockstep.{new}")
            names = {old_name: found} if old_name else vars(found)
            vars(module).update({key: value for key, value in names.items() if not key.startswith("_")})


def install() -> None:
    """Make the old paths importable. It imports none of the modules."""
    sys.meta_path.insert(0, _Aliases())
