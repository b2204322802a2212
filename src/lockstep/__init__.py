"""Multi-task fine-tuning whose result does not depend on the layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lockstep import aliases

if TYPE_CHECKING:
    from os import PathLike

    from lockstep.serving.predictor import Predictor

__version__ = "0.1.0"

aliases.install()


def load(path: str | PathLike[str], device: str = "cpu") -> Predictor:
    """Open a run folder or its `model/` for prediction."""
    # Imported here so that the command line can set its signal handlers before torch loads.
    from lockstep.serving.predictor import Predictor

    return Predictor(path, device)
