"""Old import paths. Code that was written for an earlier release keeps working through this table."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Old module -> the modules that now hold its names. A package's submodules follow it.
MOVED = {
    "commands.arguments": ["config.arguments"],
    "commands.assembly": ["assembly"],
    "commands.checking": ["config.checking"],
    "commands.config": ["config.composing"],
    "commands.training": ["training"],
    "data.batch": ["tasks.batch"],
    "data.limits": ["readers.limits"],
    "data.module": ["datamodule"],
    "data.readers": ["readers"],
    "data.rows": ["readers.rows"],
    "data.sources": ["readers.sources"],
    "model.predictor": ["serving.predictor"],
    "runtime": ["distributed"],
    "runtime.checkpoints": ["checkpoints"],
    "runtime.run_folder": ["run_folder"],
}


def _targets(name: str) -> list[str]:
    package, _, old = name.partition(".")
    parent, _, leaf = old.rpartition(".")
    found = MOVED.get(old) or [f"{new}.{leaf}" for new in MOVED.get(parent, [])]
    return [f"lockstep.{new}" for new in found] if package == "lockstep" else []


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _targets(name) else None

    def exec_module(self, module: ModuleType) -> None:
        found = [importlib.import_module(target) for target in _targets(module.__name__)]
        if len(found) == 1:
            sys.modules[module.__name__] = found[0]  # the same object, so that patching either patches both
        else:
            vars(module).update({key: value for each in found for key, value in vars(each).items() if key[0] != "_"})


def install() -> None:
    """Make the old paths importable. It imports none of the modules."""
    sys.meta_path.insert(0, _Aliases())
