"""What a task asks of a reader, and what it gets back."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple


class Shape(Enum):
    """The Python value that a reader makes of a cell."""

    TEXT = auto()  # str, as written
    LABEL = auto()  # str; None when empty
    NUMBER = auto()  # a finite float; None when empty
    LABELS = auto()  # list[str]; [] when empty or missing
    WORDS = auto()  # list[str]
    TAGS = auto()  # list[str], one per word; None when empty
    ANSWERS = auto()  # list[tuple[text, start]]; [] when unanswerable, None when not given


@dataclass(frozen=True)
class Field:
    """One value of each row. `column` is a name, a number from 0, or None for the format's default."""

    key: str  # the task key that chose the column, for messages: "text" or "label"
    shape: Shape
    column: str | int | None = None


class Row(NamedTuple):
    """One example: a value per requested field, and where it was found."""

    values: tuple[Any, ...]
    file: str
    line: int
    weight: float = 1.0  # from the task's `weight` column

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"
