"""Settings as a run's `config.yaml` and a checkpoint's hyper-parameters hold them."""

from typing import Any

from pydantic import BaseModel, field_validator, model_validator


def moved(text: str) -> str:
    """A checkpoint names its schedule by import path, and the shipped ones have moved since release 2."""
    return text.replace("lockstep.model.optimizer.", "lockstep.step.optimizer.")


class EarlierSchedules(BaseModel):
    @field_validator("schedule", check_fields=False)
    @classmethod
    def _has_moved(cls, schedule: str) -> str:
        return moved(schedule)


class EarlierTaskKeys(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_the_key_release(cls, keys: Any) -> Any:
        """Release 3 wrote it for each task."""
        if not (isinstance(keys, dict) and "release" in keys):
            return keys
        if keys["release"] is not None:
            raise ValueError(
                "the key `release` is gone, so remove it. A run that has begun continues without it. "
                "For a new run, CHANGELOG.md lists the keys that take its place"
            )
        return {key: value for key, value in keys.items() if key != "release"}
