"""The task key `joins`: which keys a task takes from the one that it joins, and what is refused."""

from collections.abc import Mapping
from typing import Any

from lockstep.errors import InputError, suggest
from lockstep.tasks.base import kind_of
from lockstep.tasks.spec import TaskSpec

SETS = ("train", "val", "test")
READING = ("format", "delimiter", "quoting", "encoding", "header", "streaming", "shuffle_buffer", "rows")
INHERITED = (*SETS, *READING, "text", "max_length")


def with_inherited_keys(tasks: Mapping[str, Any]) -> dict[str, Any]:
    """`tasks` as plain keys, where a task that joins another has that one's data keys unless it gives its own."""
    filled = dict(tasks)
    for name, task in tasks.items():
        if not isinstance(task, Mapping) or not isinstance(host := task.get("joins"), str):
            continue
        if host not in tasks or host == name:
            raise InputError(f"tasks.{name}.joins: there is no other task {host!r}. {suggest(host, tasks)}")
        if not isinstance(tasks[host], Mapping):
            continue
        if further := tasks[host].get("joins"):
            raise InputError(
                f"tasks.{name}.joins: {host} itself joins {further}. Let all join one task that joins none."
            )
        # `val: null` and `test: null` turn a set off. For the other keys, null is the same as no value.
        own = {key: value for key, value in task.items() if value is not None or key in SETS}
        filled[name] = {key: tasks[host][key] for key in INHERITED if key in tasks[host]} | own
    return filled


def joint_groups(specs: Mapping[str, TaskSpec]) -> dict[str, list[str]]:
    """Each task that has steps of its own, with all that train in them: itself first, then those that join it."""
    groups = {name: [name] for name, spec in specs.items() if spec.joins is None}
    for name, spec in sorted(specs.items()):
        if spec.joins is None:
            continue
        host = specs[spec.joins]
        for key in ("prob", "batch_size"):
            if getattr(spec, key) is not None:
                raise InputError(f"tasks.{name}.{key}: it trains in the steps of {spec.joins}. Set the key there.")
        if spec.unlabelled is not None or host.unlabelled is not None:
            raise InputError(f"tasks.{name}.joins: joined tasks share their rows, so none may add `unlabelled` ones.")
        if any(kind_of(each, specs[each]).loss_over == "batch" for each in (name, spec.joins)):
            raise InputError(f"tasks.{name}.joins: a task with a loss over the whole batch cannot be joined.")
        holds_out = isinstance(spec.val, float) or isinstance(host.val, float)
        for key in ("streaming", "rows", *(["val"] if holds_out else [])):
            if getattr(spec, key) != getattr(host, key):
                raise InputError(f"tasks.{name}.{key} must equal tasks.{spec.joins}.{key}, to give the same rows.")
        groups[spec.joins].append(name)
    return groups
