"""What a task asks of a reader, and what it gets back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Literal, NamedTuple, Self

Span = tuple[int, int, str]  # an entity's first character, the one after its last, and its type
# Which rows of one query are joined. "sorted" joins adjacent ones, and refuses a query that comes back.
Joining = Literal["anywhere", "sorted", "adjacent", "never"]


class Shape(Enum):
    """The Python value that a reader makes of a cell."""

    TEXT = auto()  # str, as written
    LABEL = auto()  # str; None when empty
    NUMBER = auto()  # a finite float; None when empty. A label may be several: a tuple of those.
    LABELS = auto()  # list[str]; [] when empty or missing
    WORDS = auto()  # list[str]
    TAGS = auto()  # list[str], one per word; None when empty
    ANSWERS = auto()  # list[tuple[text, start]]; [] when unanswerable, None when not given
    TEXTS = auto()  # list[str], from a text or a list of texts; None when empty
    CANDIDATES = auto()  # list[str], from the rows of one query
    RELEVANCE = auto()  # list[float], one per candidate; None when none is above 0
    SCORES = auto()  # list[float], one per candidate, as written; None when empty
    CELL = auto()  # whatever the file holds, to be copied to the output; None for NaN
    GROUP = auto()  # the id that the rows of one example share
    START = auto()  # an answer's offset in a column of its own; it is not among a row's values


INPUTS = (Shape.TEXT, Shape.WORDS, Shape.CANDIDATES)


@dataclass(frozen=True)
class OwnShape:
    """A kind's own way to read a cell that no `Shape` fits. A subclass with attributes is a frozen dataclass too."""

    usual_names: ClassVar[tuple[str, ...]] = ("",)  # of its column, if the task names none. "" is the field's key.

    def value(self, cell: Any, before: Sequence[Any], remarks: list[str]) -> Any:
        """The cell's value, or None for a label that is missing. A ValueError is reported with the file and line.

        Args:
            cell: What the file holds: a string in a CSV file, and any value in JSON.
            before: The values of the row's earlier fields.
            remarks: Add what had to be mended, in words that follow "3 rows".
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method `value`.")

    def for_file(self, head: Sequence[Sequence[Any]]) -> Self:
        """The shape that reads one file. `head` has its first rows' cells, up to this field's own."""
        return self

    def flattened(self, record: Any) -> tuple[Any, bool] | None:
        """A nested JSON record as a flat one, and whether it is labelled. With None, the reader decides."""
        return None


@dataclass(frozen=True)
class Field:
    """One value of each row.

    Attributes:
        key: The task key that chose the column, for messages: "text" or "label".
        shape: What to make of the cell.
        column: A name, a number from 0, None for the format's default, or a tuple with a column per label.
        names: The task's `labels`, which name the positions of a 0/1 vector and tags that are numbers.
        skip: Cells that mark a row as unlabelled.
        separators: What may stand between two labels in a cell.
        default: The cell of every row, in a table that lacks the column. With None, such a table is refused.
        passages: Whether a text may be a mapping, such as {title, text}.
        titled: Whether a column `title`, if the table has one, goes before the text.
        joining: For `CANDIDATES`.
        only_spans: For `TAGS`: the cell must list character spans, and all of them are learnt, even if they overlap.
        release: The task's `release`. With 2, a label is read as it was then.
    """

    key: str
    shape: Shape | OwnShape
    column: str | int | tuple[str | int, ...] | None = None
    names: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    separators: tuple[str, ...] = (",", ";", "|")
    default: str | None = None
    passages: bool = False
    titled: bool = False
    joining: Joining = "adjacent"
    only_spans: bool = False
    release: int | None = None

    @property
    def is_numbered(self) -> bool:
        return isinstance(self.column, int)

    @property
    def is_input(self) -> bool:
        return self.key != "label" if isinstance(self.shape, OwnShape) else self.shape in INPUTS


class Row(NamedTuple):
    """One example: a value per requested field, and where it was found."""

    values: tuple[Any, ...]
    file: str
    line: int
    weight: float = 1.0  # from the task's `weight` column
    remarks: tuple[str, ...] = ()  # what the reader had to mend, for a warning that counts such rows
    unjudged: tuple[str, ...] = ()  # its part of the passages of a `corpus` that no row of its set names
    slices: tuple[str, ...] = ()  # its cells in the task's `slices`, where those are read

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"


class Words(list[str]):
    """Words that were cut out of one text, each at its `offsets`."""

    def __init__(self, text: str, offsets: list[tuple[int, int]]) -> None:
        super().__init__(text[start:end] for start, end in offsets)
        self.text, self.offsets = text, offsets


class Tags(list[str]):
    """A tag per word, with the entities in characters. Scores count the `spans`, which tags may only approximate."""

    def __init__(self, tags: Iterable[str], spans: Iterable[Span]) -> None:
        super().__init__(tags)
        self.spans = sorted(spans)


class Marks(list[str]):
    """The labels that a row has, from a cell that also lists the `absent` ones."""

    def __init__(self, marks: dict[str, bool]) -> None:
        super().__init__(label for label, marked in marks.items() if marked)
        self.absent = [label for label, marked in marks.items() if not marked]
