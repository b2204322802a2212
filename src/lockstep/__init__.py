"""Multi-task fine-tuning whose result does not depend on the layout."""

import importlib
from typing import TYPE_CHECKING, Any

from lockstep.doc import Doc
from lockstep.errors import InputError, LockstepError
from lockstep.feature import Feature

if TYPE_CHECKING:
    from lockstep.api import train
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.module import MultiTaskModule
    from lockstep.predict.predictor import load
    from lockstep.storage.run_folder import Run

__version__ = "0.4.0"
__all__ = [
    "Doc",
    "Feature",
    "InputError",
    "LockstepError",
    "MultiTaskDataModule",
    "MultiTaskModule",
    "Run",
    "load",
    "train",
]

# They are imported on first use, so that the command line can set its signal handlers before torch loads.
_HOMES = {
    "MultiTaskDataModule": "datamodule",
    "MultiTaskModule": "module",
    "Run": "storage.run_folder",
    "load": "predict.predictor",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lockstep.{_HOMES[name]}"), name)
