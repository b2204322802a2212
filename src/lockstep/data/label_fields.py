"""The fields that a task reads, with the task keys that say how to read its labels."""

from collections.abc import Collection
from dataclasses import replace

from lockstep.errors import InputError
from lockstep.readers.cells import as_label
from lockstep.readers.rows import Field, Shape
from lockstep.tasks.base import kind_of
from lockstep.tasks.spec import TaskSpec

CERTAIN_SEPARATORS = ("#", "\n", "\t")  # doccano writes the first
POSSIBLE_SEPARATORS = (" / ", " + ", " & ", " - ", "/", "+", "&", " ", "::", ":", "__", "~", "^")


def fields_of(name: str, spec: TaskSpec, found_separator: str = "") -> tuple[Field, ...]:
    """The kind's fields. A key that cannot apply to them is refused.

    Args:
        name: The task's name.
        spec: Its keys.
        found_separator: One more separator between labels, which the training data showed.
    """
    kind = kind_of(name, spec)
    *inputs, last = fields = kind.fields(spec)
    shape = last.shape if kind.label_shape else None
    for key, unusable, problem in (
        (
            "group",
            spec.group is not None and not {Shape.WORDS, Shape.CANDIDATES} & {f.shape for f in fields},
            "does not join rows",
        ),
        (
            "label",
            isinstance(spec.label_column, tuple) and shape not in (Shape.LABEL, Shape.LABELS),
            "reads one column",
        ),
        ("separator", spec.separator and shape is not Shape.LABELS, "has no lists of labels"),
        ("skip_labels", spec.skip_labels and shape is None, "has no labels"),
    ):
        if unusable:
            raise InputError(f"tasks.{name}.{key}: the kind {spec.kind} {problem}.")
    if shape is None:
        return tuple(fields)
    separators = (spec.separator,) if spec.separator else (*last.separators, *found_separator)
    skip = tuple(filter(None, map(as_label, spec.skip_labels or ())))
    return (*inputs, replace(last, names=tuple(spec.labels or ()), skip=skip, separators=separators))


def joined_label(
    labels: Collection[str], known: Collection[str], separators: Collection[str]
) -> tuple[str, str] | None:
    """One of `labels` that consists of `known` labels and one of the `separators`, with that separator."""
    for separator in separators:
        for label in labels:
            if separator in label and all(part.strip() in known for part in label.split(separator)):
                return label, separator
    return None
