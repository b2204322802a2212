"""A task's `max_length` and `truncate`, where its own keys leave them to the run's settings or to the encoder."""

from lockstep.errors import InputError
from lockstep.model.pretrained import Pretrained
from lockstep.settings import Settings
from lockstep.tasks.base import kind_of
from lockstep.tasks.spec import TaskSpec

RELEASE_2_LENGTH = 128


def max_length_of(name: str, settings: Settings, pretrained: Pretrained) -> int:
    """The most tokens in one of the task's windows."""
    spec, limit = settings.tasks[name], pretrained.positions
    wanted = spec.max_length or settings.data.max_length
    if wanted and limit and wanted > limit:
        key = f"tasks.{name}.max_length" if spec.max_length else "data.max_length"
        raise InputError(f"{key} is {wanted}, and {pretrained.name} takes at most {limit} tokens.")
    if wanted:
        return wanted
    if spec.release == 2:
        return min(RELEASE_2_LENGTH, limit or RELEASE_2_LENGTH)
    return pretrained.default_length(for_vectors=kind_of(name, spec).pools_only)


def with_truncation(name: str, settings: Settings, pretrained: Pretrained) -> TaskSpec:
    """The task's keys. Without a `truncate`, it cuts as the task that it joins does, or else if a length is set."""
    spec = settings.tasks[name]
    if spec.truncate is not None or not kind_of(name, spec).can_truncate:
        return spec
    truncate = settings.tasks[spec.joins].truncate if spec.joins else None
    if truncate is None and spec.release != 2 and (spec.max_length or settings.data.max_length):
        truncate = pretrained.tokenizer.pretrained.truncation_side
    return spec.model_copy(update={"truncate": truncate})
