"""The keys `folds` and `fold`."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from lockstep.schema import Section, setting

MAX_FOLDS = 100


class FoldKeys(Section):
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = setting(
        None, "cross-validate in this many folds of each task's train, and list the labels that look wrong"
    )
    fold: NonNegativeInt | None = setting(None, "train only this one of the folds, counted from 0")
