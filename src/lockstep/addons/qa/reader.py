"""The reader for a question, its context, and the answers in that context."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lockstep.addons.raw_text.bad_marks import LOST_ANSWER
from lockstep.addons.raw_text.marked_spans import Mark, ReadsMarks
from lockstep.addons.raw_text.offset_units import INCLUSIVE
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.base import Record, read_cell
from lockstep.readers.cells import UNLABELLED, as_label, as_list, as_text, is_empty_text, parsed, show
from lockstep.readers.columns import Column, is_blank, peek
from lockstep.readers.unannotated import ANNOTATOR, by_annotator

_START_NAMES = ("answer_start", "answer_starts", "answers.answer_start", "answers_start", "start_char", "char_start")
START = Column("answer_start", None, (*_START_NAMES, "start"))


class AnswerReader(ReadsMarks):
    """Fills `Doc.spans` with the answers. An unanswerable question has an empty list."""

    annotation = "answers"
    takes = ("skip_labels", "offsets")
    skip_reasons = (LOST_ANSWER,)

    def input_columns(self) -> list[Column]:
        names = ["question", "context"] if self.spec.text is None else self.spec.text_columns
        if len(names) != 2:
            raise InputError(f"text: qa reads two columns, [question, context], and not {self.spec.text!r}.")
        if INCLUSIVE in (self.offsets or ""):
            raise InputError(f"offsets: an answer has only a start, so leave out {INCLUSIVE}.")
        return [Column("text", name, is_input=True) for name in names]

    def label_columns(self) -> list[Column]:
        return [Column("label", "answers")] if self.spec.label is None else super().label_columns()

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        return [], [START, ANNOTATOR] if self.labelled else []

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        if not self.labelled:
            return records
        head, records = peek(records)
        if not is_blank(record.others[START.key] for record in head):
            records = map(_with_start, records)
        head, records = peek(by_annotator(records))
        self.look_at(head, lambda record: (self.new_doc(record), _as_marks(record.label) or []))
        return records

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        if (marks := read_cell("label", _as_marks, cell)) is None:
            return False
        doc.spans = [span for spans in self.located(doc, marks) for span in spans]
        if marks and not doc.spans:  # the question is not unanswerable
            doc.meta.remarks = (LOST_ANSWER,)
        return bool(doc.spans or not marks)

    def is_empty(self, doc: Doc) -> bool:
        return any(map(is_empty_text, doc.texts))


def _with_start(record: Record) -> Record:
    """Join an answer's text and its offset, or a list of each, into the one cell that SQuAD would have."""
    answer, start = record.label, record.others[START.key]
    if answer is UNLABELLED:
        return record
    with suppress(ValueError):  # the answer's own error comes later, with its line
        if (starts := as_list(start)) is not None and (texts := as_list(answer)) is not None:
            record.label = {"text": list(texts), "answer_start": list(starts)}
            return record
        text, offset = as_label(answer), as_label(start)
        if text is None and offset == "-1":
            record.label = []
        elif text and as_text(record.inputs[1]).count(text) > 1:  # an answer that occurs once needs no offset
            record.label = {"text": answer, "answer_start": offset}
    return record


def _as_marks(cell: Any) -> list[Mark] | None:
    """An answer's text settles its end."""
    if (answers := _as_answers(cell)) is None:
        return None
    starts = [-1 if start is None else start for _, start in answers]
    return [Mark(start, start + 1, [""], text) for start, (text, _) in zip(starts, answers, strict=True)]


def _as_answers(cell: Any) -> list[tuple[str, int | None]] | None:
    """Each answer's text, and its start if that is given. None if the cell is empty."""
    if isinstance(cell, str) and cell.strip() == "[]":
        return []
    if isinstance(cell, str) and re.search("answer_start|[\"']start[\"']", cell):
        cell = parsed(cell)
    if not isinstance(cell, list | dict):
        text = as_label(cell)
        return [(text, None)] if text else None
    try:
        pairs = _texts_and_starts(cell)
        return [(as_text(text), None if start is None else int(start)) for text, start in pairs if as_label(text)]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(f"expected answers with `text` and `answer_start`, not {show(cell)}.") from None


def _texts_and_starts(cell: list[Any] | dict[str, Any]) -> list[tuple[Any, Any]]:
    def start_of(answer: dict[Any, Any], default: Any = None) -> Any:
        return answer.get("answer_start", answer.get("start", default))

    if isinstance(cell, list):
        return [(each["text"], start_of(each)) if isinstance(each, dict) else (each, None) for each in cell]
    if isinstance(cell["text"], list):  # as on the hub: a list of texts, and a list of starts
        return list(zip(cell["text"], start_of(cell, [None] * len(cell["text"])), strict=True))
    return [(cell["text"], start_of(cell))]
