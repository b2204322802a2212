"""A task's first `Decisions`: what its own keys leave to the run's settings, to the encoder or to an earlier model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from lockstep.errors import InputError
from lockstep.model.pretrained import Pretrained
from lockstep.settings import Settings
from lockstep.tasks.kinds import kind_of
from lockstep.tasks.labels import Decisions
from lockstep.tasks.long_inputs import ReadsInWindows
from lockstep.tasks.spec import TaskSpec, Truncation


@runtime_checkable
class HasFirstOptions(Protocol):
    @classmethod
    def first_options(cls, name: str, spec: TaskSpec, pretrained: Pretrained, init_from: Path | None) -> dict[str, Any]:
        """The options that follow from the encoder or from an earlier model. The task's own replace them."""


def decide(
    name: str, settings: Settings, pretrained: Pretrained, init_from: Path | None, begun: Mapping[str, Any] | None
) -> Decisions:
    """The task's length, truncation and first options. A resumed run keeps those that it has `begun` with."""
    spec, limit = settings.tasks[name], pretrained.positions
    kind, wanted = kind_of(name, spec), spec.max_length or settings.data.max_length
    if wanted and limit and wanted > limit:
        key = f"tasks.{name}.max_length" if spec.max_length else "data.max_length"
        raise InputError(f"{key} is {wanted}, and {pretrained.name} takes at most {limit} tokens.")
    if begun:
        decided = Decisions.of(begun)
        if decided.held_share != spec.val:  # the run will be refused for that
            decided.held_out = ""
        return replace(decided, max_length=min(decided.max_length, limit or decided.max_length))
    decided = Decisions(wanted or pretrained.default_length(for_vectors=kind.head == "vector"))
    if issubclass(kind, ReadsInWindows):
        decided.truncate = _truncation(spec, settings, pretrained)
    if issubclass(kind, HasFirstOptions):
        decided.options = kind.first_options(name, spec, pretrained, init_from)
    return decided


def _truncation(spec: TaskSpec, settings: Settings, pretrained: Pretrained) -> Truncation:
    """Without a `truncate`, a task cuts as the task that it joins does, or else if a length is set."""
    for given in (spec.truncate, settings.tasks[spec.joins].truncate if spec.joins else None):
        if given is not None:
            return given
    return pretrained.tokenizer.pretrained.truncation_side if spec.max_length or settings.data.max_length else False
