"""The keys of a task, as a task file gives them."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictStr,
    model_validator,
)

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Name = Annotated[str, BeforeValidator(str)]
Column = NonNegativeInt | str


class Section(BaseModel):
    """A group of settings in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class TaskSpec(Section):
    kind: str
    train: str | list[Any] | dict[str, Any]
    val: Annotated[float, Field(gt=0, lt=1, strict=True)] | StrictStr | list[Any] | dict[str, Any] | None = None
    test: str | list[Any] | dict[str, Any] | None = None
    text: Column | Annotated[list[Column], Field(min_length=1)] | None = None
    label: Column | Annotated[list[Column], Field(min_length=1)] | None = None  # a list has a column per label
    group: Column | None = None  # the column whose equal, adjacent values make one example
    weight: Column | None = None  # the column of each training row's weight

    joins: str | None = None  # another task, in whose steps and on whose rows this one trains
    prob: Weight | None = None
    loss_weight: Weight = 1.0
    batch_size: PositiveInt | None = None
    max_length: PositiveInt | None = None
    metric: str | None = None
    labels: list[Name] | None = None
    skip_labels: list[Name] | None = None  # cells that mark a row as unlabelled
    separator: Annotated[str, Field(min_length=1)] | None = None  # between the labels in a cell
    class_weights: Literal["balanced"] | list[Weight] | dict[Name, Weight] | None = None
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    head: dict[str, Any] | None = None  # {_target_: the user's own head, and its further arguments}
    teacher: str | None = None  # a run or a model folder to distil from
    teacher_weight: Annotated[float, Field(gt=0, le=1)] = 0.5  # the teacher's share of the loss
    teacher_temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0  # divides both models' logits
    unlabelled: str | list[Any] | dict[str, Any] | None = None  # further texts, which only the teacher labels
    options: dict[str, Any] = {}  # the kind's own settings

    streaming: bool = False
    shuffle_buffer: PositiveInt = 10_000
    rows: PositiveInt | None = None  # rows in a pass over a stream; spares counting them

    format: str | None = None
    delimiter: str | None = None
    quoting: bool | int | str | None = None
    encoding: str | None = None
    header: bool | None = None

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
    def text_columns(self) -> list[int | str | None]:
        return list(self.text) if isinstance(self.text, list) else [self.text]
