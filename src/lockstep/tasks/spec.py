"""The keys of a task, as a task file gives them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, StrictStr, model_validator

from lockstep.errors import InputError, suggest
from lockstep.registry import extensible
from lockstep.schema import Column, Columns, ForSomeReaders, Section, Source, setting

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Name = Annotated[str, BeforeValidator(str)]
Truncation = Literal["right", "left", "middle", False]
HeldOutShare = Annotated[float, Field(gt=0, lt=1, strict=True)]

SETS = ("train", "val", "test")
READING = ("format", "delimiter", "quoting", "encoding", "header", "skip_rows", "streaming", "shuffle_buffer", "rows")
INHERITED = (*SETS, *READING, "text", "split_by", "max_length")  # by a task that joins another


@extensible
class TaskSpec(Section):
    kind: str = setting(..., "a shipped kind's name, or the import path of your own")
    train: Source = setting(..., "the training data", "content")
    val: HeldOutShare | StrictStr | list[Any] | dict[str, Any] | None = setting(
        None, "validation data, a mapping of named sets, or a share of train to hold out", "content"
    )
    test: Source | None = setting(None, "test data, or a mapping of named sets", "content")
    text: Columns | None = setting(None, "the input's column or columns, by name or by number from 0")
    label: Columns | None = setting(None, "the label's column, or a list with a column per label or target")
    group: Annotated[Column | None, ForSomeReaders("does not join rows")] = setting(
        None, "the column whose equal values make one example: a sentence, or a query"
    )
    split_by: Column | None = setting(None, "a column whose equal values stay on one side of a holdout")
    weight: Column | None = setting(None, "the column of each training row's weight")

    joins: str | None = setting(None, "another task, in whose steps and on whose rows this one trains")
    prob: Weight | None = setting(None, "its share of the steps; null leaves that to the mixing policy")
    loss_weight: Weight = setting(1.0, "multiplies its loss, and the limit at which its gradient is clipped")
    batch_size: PositiveInt | None = setting(None, "replaces data.batch_size for this task")
    max_length: PositiveInt | None = setting(None, "replaces data.max_length for this task")
    truncate: Truncation | None = setting(
        None, "cut a long input at the right, left or middle, or false to read it whole; null cuts at a set max_length"
    )
    metric: str | None = setting(None, "the score that chooses the best model; null is the kind's own")
    labels: list[Name] | None = setting(None, "the labels' names in order; null is those in train, sorted")
    skip_labels: Annotated[list[Name] | None, ForSomeReaders("has no labels")] = setting(
        None, "labels that mark a row as unlabelled, or types of entities or links to leave out"
    )
    class_weights: Literal["balanced"] | list[Weight] | dict[Name, Weight] | None = setting(
        None, "balanced, a list, or a mapping from label to weight"
    )
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.0, "the share of each target that is spread evenly over all classes"
    )
    head: dict[str, Any] | None = setting(None, "a head of your own: its _target_ and its further arguments")
    options: dict[str, Any] = setting(dict, "the kind's own settings")
    accept_doubts: bool = setting(False, "train even if the data looks misread", "nothing")
    streaming: bool = setting(False, "read the rows as they are needed, and keep no tokens in the cache")
    shuffle_buffer: PositiveInt = setting(10_000, "how many rows of a stream are shuffled together")
    rows: PositiveInt | None = setting(None, "the rows in a pass over a stream, which spares counting them")

    format: str | None = setting(None, "the files' format; null follows their names, and then their content")
    delimiter: str | None = setting(None, "what separates a table's cells; null finds it in the first lines")
    quoting: bool | int | str | None = setting(None, "csv or none; null finds out from the file")
    encoding: str | None = setting(None, "the files' encoding; null is UTF-8")
    header: bool | None = setting(None, "whether a table has a row of names; null follows text and label")
    skip_rows: NonNegativeInt = setting(0, "rows to skip below a table's header, as in the exports of survey tools")

    @model_validator(mode="after")
    def _rows_fit_a_stream(self) -> "TaskSpec":
        if self.rows and (not self.streaming or isinstance(self.val, float)):
            raise ValueError("`rows` needs `streaming: true`, and a `val` that is not a share")
        return self

    @property
    def label_column(self) -> int | str | tuple[int | str, ...] | None:
        """`label` as a reader takes it. A list of one is that column."""
        if not isinstance(self.label, list):
            return self.label
        return tuple(self.label) if len(self.label) > 1 else self.label[0]

    @property
    def scoring_columns(self) -> dict[str, tuple[int | str, ...]]:
        """Further columns that are read of a set that is scored, by the key that names them. Add-ons have such keys."""
        return {}

    @property
    def text_columns(self) -> list[int | str | None]:
        return list(self.text) if isinstance(self.text, list) else [self.text]


READER_KEYS = {
    key: mark
    for key, field in TaskSpec.model_fields.items()
    for mark in field.metadata
    if isinstance(mark, ForSomeReaders)
}


def with_inherited_keys(tasks: Mapping[str, Any]) -> dict[str, Any]:
    """`tasks` as plain keys, where a task that joins another has that one's data keys unless it gives its own."""
    filled, inherited = dict(tasks), [*INHERITED, *(key for key, mark in READER_KEYS.items() if mark.inherited)]
    for name, task in tasks.items():
        if not isinstance(task, Mapping) or not isinstance(joined := task.get("joins"), str):
            continue
        if joined not in tasks or joined == name:
            raise InputError(f"tasks.{name}.joins: there is no other task {joined!r}. {suggest(joined, tasks)}")
        if not isinstance(tasks[joined], Mapping):
            continue
        if further := tasks[joined].get("joins"):
            raise InputError(
                f"tasks.{name}.joins: {joined} itself joins {further}. Let all join one task that joins none."
            )
        # `val: null` and `test: null` turn a set off. For the other keys, null is the same as no value.
        own = {key: value for key, value in task.items() if value is not None or key in SETS}
        filled[name] = {key: tasks[joined][key] for key in inherited if key in tasks[joined]} | own
    return filled
