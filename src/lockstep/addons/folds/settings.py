"""The keys `folds` and `fold`."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from lockstep.schema import Section, setting

MAX_FOLDS = 100


class FoldKeys(Section):
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = setting(
        None, "cross-validate in this many folds of train, list labels that look wrong, then train on all rows"
    )
    fold: NonNegativeInt | None = setting(None, "train only this one of the folds, counted from 0")

    @model_validator(mode="before")
    @classmethod
    def _a_fold_saves_its_last_weights(cls, keys: Any) -> Any:
        """Weights that were chosen on a fold's rows would score too well on them."""
        if isinstance(keys, dict) and keys.get("folds") and isinstance(checkpoint := keys.get("checkpoint", {}), dict):
            return keys | {"checkpoint": checkpoint | {"select": "last"}}
        return keys

    @model_validator(mode="after")
    def _fold_is_one_of_the_folds(self) -> Self:
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise ValueError(f"fold={self.fold} counts from 0, so it needs folds={max(2, self.fold + 1)} or more")
        return self
