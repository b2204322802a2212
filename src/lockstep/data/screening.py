"""Rows that can be read, but must not be learnt as they stand: empty texts, totals, and labels in two spellings."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

from lockstep.doc import Doc
from lockstep.readers.base import DocReader
from lockstep.readers.sources import Source
from lockstep.tasks.survey import folded

EMPTY_TEXT = "an empty text"
TOTALS = "a table's totals in place of a text and its label"
_TOTAL = re.compile(r"(?:grand|sub-?)?(?:totals?|totale|totaal|sum|summe|gesamt|итого|合计|合計)[\W\d]*(?:rows)?\W*")
_FIGURE = re.compile(r"[\W\d]*")


def screened(reader: DocReader, source: Source) -> Iterator[Doc]:
    """The documents of `source`. Two sorts lose their label, and get the reason as their remark.

    They are those with empty inputs, and a file's last row if it holds totals. A prediction's input stays whole.
    """
    if not reader.labelled:
        yield from reader.read(source)
        return
    for doc, following in pairwise(chain(reader.read(source), [None])):
        assert doc is not None
        if reader.is_empty(doc):
            yield _skipped(doc, EMPTY_TEXT)
        elif (following is None or following.meta.file != doc.meta.file) and _holds_totals(doc, reader):
            yield _skipped(doc, TOTALS)
        else:
            yield doc


def as_one_text(value: Any) -> str:
    """A cell as text. The items of a list, such as a sentence's words, are joined."""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return "" if value is None else str(value)


def _skipped(doc: Doc, reason: str) -> Doc:
    doc.meta.labelled, doc.meta.remarks = False, (reason,)
    return doc


def _holds_totals(doc: Doc, reader: DocReader) -> bool:
    """Whether the row has a word such as "Total", and beside it only numbers."""
    if doc.words is not None and doc.spans is not None:  # no table sums up character spans
        return False
    cells = [*doc.texts, *(candidate.text for candidate in doc.candidates or ())]
    cells += [span.label or doc.text[span.start : span.end] for span in doc.spans or ()]
    if reader.label_columns() or doc.candidates == []:
        cells.append(as_one_text(doc.label_names()))
    words = [cell for cell in map(folded, cells) if not _FIGURE.fullmatch(cell)]
    return 0 < len(words) < len(cells) and all(_TOTAL.fullmatch(word) for word in words)


def commonest_spellings(counts: Mapping[str, int]) -> list[str]:
    """The labels, with only the commonest of those that differ in nothing but case or spacing."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(folded(label), label)
    return list(spellings.values())


@dataclass(frozen=True)
class Spellings:
    """A label that differs from one of `labels` only in case or spacing is read as that one."""

    labels: tuple[str, ...]
    numbered: bool = False  # whether a label that is a position in `labels` is replaced by its name

    @cached_property
    def _known(self) -> set[str]:
        return {*self.labels, "True", "False"}  # a task takes these two for YAML's `true` and `false`

    @cached_property
    def _by_folded(self) -> dict[str, str]:
        return {folded(label): label for label in self.labels}

    @cached_property
    def _by_number(self) -> dict[str, str]:
        return {str(number): label for number, label in enumerate(self.labels) if self.numbered}

    def apply(self, doc: Doc) -> None:
        if self._known.issuperset(doc.labels or ()):
            return
        names = []
        for name in doc.labels or ():
            if name not in self._known and doc.meta.unmarked is None and (new := self._by_folded.get(folded(name))):
                doc.meta.remarks += (
                    f"have the label {name!r}, which is read as {new!r}, since they differ only in case or spacing. "
                    "To keep them apart, list both in `labels`",
                )
                name = new
            names.append(self._by_number.get(name, name))
        doc.labels = list(dict.fromkeys(names))
