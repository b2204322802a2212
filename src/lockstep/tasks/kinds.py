"""Find a task's kind, refuse the keys that it cannot apply, and let a task build on the one that it joins."""

import math
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from lockstep.errors import InputError
from lockstep.readers.columns import Column, matching
from lockstep.registry import resolve
from lockstep.tasks import KINDS
from lockstep.tasks.base import Task
from lockstep.tasks.long_inputs import ReadsInWindows
from lockstep.tasks.sequence import SequenceTask
from lockstep.tasks.spec import READER_KEYS, TaskSpec

# Nothing calls these hooks any more, so a kind that has one would silently lose it.
RETIRED_HOOKS = {"label_shape", "default_options", "unused_keys", "pools_only", "can_truncate", "builds_on_host"}
RETIRED_HOOKS |= {"fields", "input_fields", "labels_in", "traits_of", "traits_of_row", "check_labels", "check_columns"}
RETIRED_HOOKS |= {"readings", "is_empty", "empty_result", "export_recipe", "truth", "is_wrong", "max_texts"}
RETIRED_HOOKS |= {"skipped_when", "is_like", "rows_per_example", "class_weights", "higher_is_better"}


@runtime_checkable
class BuildsOnJoinedTask(Protocol):
    """A kind whose answers need those of the task that it `joins`. Outside training, it gets them in the same pass.

    Each example's `joined_prediction` is then what that task predicts. Both must encode a text to the same tokens.
    """

    def build_on(self, joined: Task) -> None:
        """Accept or refuse the joined task. It is called before `encode`."""


def kind_of(name: str, spec: TaskSpec) -> type[Task]:
    kind = resolve(spec.kind, KINDS, f"tasks.{name}.kind")
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise InputError(f"tasks.{name}.kind: {spec.kind!r} is not a subclass of lockstep.tasks.base.Task.")
    if retired := RETIRED_HOOKS.intersection(dir(kind)):
        raise InputError(
            f"tasks.{name}.kind: {spec.kind} has `{min(retired)}`, which Lockstep does not use. "
            "CHANGELOG.md shows how to port a kind."
        )
    _refuse_unusable_keys(name, spec, kind)
    return kind


def _refuse_unusable_keys(name: str, spec: TaskSpec, kind: type[Task]) -> None:
    reader = kind.reader(spec)
    too_many = f"reads at most {reader.max_texts} columns" if reader.max_texts != 1 else "reads one column"
    has_many = issubclass(kind, SequenceTask) and reader.has_many_columns
    reads_label = has_many and any(matching(Column("label", c.name), spec.text_columns) for c in reader.label_columns())
    can_truncate = issubclass(kind, ReadsInWindows)
    # A class that replaces `loss` does not inherit the `loss_keys` of the loss that it replaces.
    nearest = next(vars(base) for base in kind.__mro__ if vars(base).keys() & {"loss", "loss_keys"})
    loss_keys = nearest.get("loss_keys", ())
    not_in_loss = "does not apply it. Remove the key. A kind of your own that applies it must list it in `loss_keys`"
    own_keys = {key: mark for key, mark in READER_KEYS.items() if not (mark.inherited and spec.joins)}
    untaken = {key: mark.refusal for key, mark in own_keys.items() if key not in reader.takes}
    for key, is_refused, problem in (
        ("text", not has_many and len(spec.text_columns) > (reader.max_texts or math.inf), too_many),
        ("text", reads_label, "would read its own label. Take the column of `label` out of `text`"),
        *((key, getattr(spec, key) not in (None, []), refusal) for key, refusal in untaken.items()),
        ("label", isinstance(spec.label_column, tuple) and "label_columns" not in reader.takes, "reads one column"),
        ("truncate", spec.truncate and not can_truncate, "cannot cut its inputs so. Remove the key"),
        ("weight", spec.weight is not None and "weight" not in loss_keys, not_in_loss),
        ("label_smoothing", spec.label_smoothing and "label_smoothing" not in loss_keys, not_in_loss),
    ):
        if is_refused:
            raise InputError(f"tasks.{name}.{key}: the kind {spec.kind} {problem}.")


def scores_on_device(task: Task) -> bool:
    """A class that replaces `loss`, `metric_inputs` or `decode` must declare it again, as its own may need the CPU."""
    names = {"loss", "metric_inputs", "decode", "scores_on_device"}
    nearest = next(vars(base) for base in type(task).__mro__ if vars(base).keys() & names)
    return bool(nearest.get("scores_on_device")) and task.loss_over != "batch"


def needed_task(task: Task) -> str | None:
    """The name of the task without whose answers `task` cannot answer, or None."""
    return task.spec.joins if task.spec.joins and isinstance(task, BuildsOnJoinedTask) else None


def build_on_joined_tasks(tasks: Mapping[str, Task]) -> None:
    for task in tasks.values():
        if task.spec.joins and isinstance(task, BuildsOnJoinedTask):
            if task.spec.joins not in tasks:
                raise task.error("joins", f"the model has no task {task.spec.joins!r}.")
            task.build_on(tasks[task.spec.joins])
