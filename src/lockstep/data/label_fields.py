"""The fields that a task reads, with the task keys that say how to read its labels."""

from dataclasses import replace

from lockstep.errors import InputError
from lockstep.readers.cells import as_label
from lockstep.readers.rows import Field, Shape
from lockstep.tasks.base import kind_of
from lockstep.tasks.spec import TaskSpec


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

    def refusal(key: str, problem: str) -> InputError:
        return InputError(f"tasks.{name}.{key}: the kind {spec.kind} {problem}.")

    if spec.group is not None and not any(field.shape in (Shape.WORDS, Shape.CANDIDATES) for field in fields):
        raise refusal("group", "does not join rows")
    if isinstance(spec.label_column, tuple) and shape not in (Shape.LABEL, Shape.LABELS):
        raise refusal("label", "reads one column")
    if spec.separator and shape is not Shape.LABELS:
        raise refusal("separator", "has no lists of labels")
    if spec.skip_labels and shape is None:
        raise refusal("skip_labels", "has no labels")
    if shape is None:
        return tuple(fields)
    separators = (spec.separator,) if spec.separator else (*last.separators, *found_separator)
    skip = tuple(filter(None, map(as_label, spec.skip_labels or ())))
    return (*inputs, replace(last, names=tuple(spec.labels or ()), skip=skip, separators=separators))
