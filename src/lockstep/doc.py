"""The data model. A reader fills a `Doc` with the truth, and a kind's `decode` fills one with a prediction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

Offsets = tuple[int, int]  # of a word's first character, and of the one after its last


@dataclass(frozen=True, order=True, slots=True)
class Span:
    """Characters of a document's last text: an entity, or an answer, which has no label."""

    start: int
    end: int
    label: str = ""
    score: float | None = field(default=None, compare=False)


@dataclass(frozen=True, order=True, slots=True)
class Link:
    """A typed, directed link between two entities."""

    head: Span
    tail: Span
    label: str
    score: float | None = field(default=None, compare=False)


class Candidate(NamedTuple):
    """A passage or a choice for a query. The higher its grade, the more relevant it is."""

    text: str
    grade: float | None = None


@dataclass(slots=True)
class Meta:
    """Where a document was read, and what else its row holds.

    Attributes:
        file: The file's path, or the data set's name.
        line: The row's first line, from 1.
        labelled: Whether the document can be learnt from. It is false in a prediction's input.
        weight: From the task's `weight` column.
        columns: Further cells of the row by their column, such as those of `split_by`, `slices` and `keep`.
        unmarked: The labels that the row marks as absent, if it has a 0 or a 1 for each label.
        remarks: What the reader had to mend, or why it skips the row. Each follows words such as "3 rows".
    """

    file: str = ""
    line: int = 0
    labelled: bool = False
    weight: float = 1.0
    columns: dict[str, Any] = field(default_factory=dict)
    unmarked: list[str] | None = None
    remarks: tuple[str, ...] = ()

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass(slots=True)
class Doc:
    """One input, with what is true of it or what is predicted for it. A part that does not apply is None.

    Attributes:
        texts: One text, a pair, the cells of many columns, a question and its context, or a query.
        words: Where the words of `text` are, if it comes cut into words.
        tags: One for each of `words`.
        labels: The classes.
        values: The numbers. None stands for a target that the row lacks.
        spans: The entities in `text`, or the answers.
        links: The links between `spans`.
        candidates: The passages or the choices for the query.
        scores: In a prediction, the probability of the answer, or of each label or tag.
        extras: In a prediction, further keys for the result. Elsewhere, what a reader has to tell its kind.
        meta: Where it was read.
    """

    texts: tuple[str, ...] = ()
    words: list[Offsets] | None = None
    tags: list[str] | None = None
    labels: list[str] | None = None
    values: list[Any] | None = None
    spans: list[Span] | None = None
    links: list[Link] | None = None
    candidates: list[Candidate] | None = None
    scores: list[float] | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    meta: Meta = field(default_factory=Meta)

    def __copy__(self) -> "Doc":
        """It has its own lists and `extras`."""
        lists = {name: list(part) for name in Doc.__slots__ if isinstance(part := getattr(self, name), list)}
        return replace(self, extras=dict(self.extras), **lists)  # type: ignore[arg-type]

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Doc":
        """A tokenised sentence. Its text has one space between the words."""
        offsets, start = [], 0
        for word in words:
            offsets.append((start, start + len(word)))
            start += len(word) + 1
        return cls((" ".join(words),), offsets)

    @property
    def text(self) -> str:
        """The text that `words` and `spans` point into: the only one, or a question's context."""
        return self.texts[-1]

    def text_at(self, offsets: Iterable[Offsets]) -> list[str]:
        """The characters at each of `offsets`, as in `doc.text_at(doc.words)`."""
        text = self.text
        return [text[start:end] for start, end in offsets]

    def label_names(self) -> list[str]:
        """The names in its annotation, each as often as it occurs: tags, classes, or the types of links or spans."""
        if self.tags is not None:
            return self.tags
        if self.labels is not None:
            return self.labels
        marks: Sequence[Link | Span] = (self.spans or []) if self.links is None else self.links
        return [mark.label for mark in marks if mark.label]

    def unlabelled(self) -> "Doc":
        """A copy that has only the inputs, as a prediction reads them."""
        candidates = self.candidates and [Candidate(candidate.text) for candidate in self.candidates]
        return Doc(self.texts, self.words, candidates=candidates, meta=replace(self.meta, labelled=False))
