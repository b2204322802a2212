"""Multi-task fine-tuning whose result does not depend on the layout."""

import pkgutil
from typing import TYPE_CHECKING, Any

from lockstep import registry
from lockstep.doc import Doc
from lockstep.errors import InputError, LockstepError
from lockstep.feature import Feature

if TYPE_CHECKING:
    from lockstep.api import train as train
    from lockstep.datamodule import MultiTaskDataModule as MultiTaskDataModule
    from lockstep.module import MultiTaskModule as MultiTaskModule
    from lockstep.storage.run_folder import Run as Run

__version__ = "0.4.0"

# They are imported on first use, so that the command line can set its signal handlers before torch loads.
_HOMES = {
    "MultiTaskDataModule": "lockstep.datamodule:MultiTaskDataModule",
    "MultiTaskModule": "lockstep.module:MultiTaskModule",
    "Run": "lockstep.storage.run_folder:Run",
    "train": "lockstep.api:train",
    **registry.entries("api"),
}
__all__ = ["Doc", "Feature", "InputError", "LockstepError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}.{registry.note_on_missing(name)}")
    return pkgutil.resolve_name(_HOMES[name])
