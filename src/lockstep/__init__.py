"""Multi-task fine-tuning whose result does not depend on the layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from lockstep.model.predictor import Predictor

__version__ = "0.1.0"


def load(path: str | PathLike[str], device: str = "cpu") -> Predictor:
    """Open a run folder or its `model/` for prediction."""
    # Imported here so that the command line can set its signal handlers before torch loads.
    from lockstep.model.predictor import Predictor

    return Predictor(path, device)
