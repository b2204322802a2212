"""The reader for a question, its context, and the answers in that context."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import regex

from lockstep.addons.raw_text.marked_spans import find_nearby
from lockstep.doc import Doc, Span
from lockstep.errors import InputError
from lockstep.readers.base import DocReader, Record, read_cell
from lockstep.readers.cells import UNLABELLED, as_label, as_list, as_text, is_empty_text, parsed, show
from lockstep.readers.columns import Column, is_blank, peek
from lockstep.readers.unannotated import ANNOTATOR, by_annotator

MOVED_ANSWER = "have an answer whose `answer_start` was a few characters off. It was found nearby"
_START_NAMES = ("answer_start", "answer_starts", "answers.answer_start", "answers_start", "start_char", "char_start")
START = Column("answer_start", None, (*_START_NAMES, "start"))


class AnswerReader(DocReader):
    """Fills `Doc.spans` with the answers. An unanswerable question has an empty list."""

    annotation = "answers"

    def input_columns(self) -> list[Column]:
        names = ["question", "context"] if self.spec.text is None else self.spec.text_columns
        if len(names) != 2:
            raise InputError(f"text: qa reads two columns, [question, context], and not {self.spec.text!r}.")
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
        return by_annotator(records)

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        if (answers := read_cell("label", _as_answers, cell)) is None:
            return False
        doc.spans = []
        for written, given_start in answers:
            text = written if written in doc.text else written.strip()
            start = _start_of(text, given_start, doc.text)
            doc.spans.append(Span(start, start + len(text)))
            if given_start not in (None, start):
                doc.meta.remarks = (MOVED_ANSWER,)
        return True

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


def _start_of(text: str, given: int | None, context: str) -> int:
    """The true offset of the answer `text`. With none `given`, a whole word wins over a match inside one."""
    if text not in context:
        raise ValueError(f"the answer {show(text)} is not in the context.")
    if given is None:
        whole = regex.search(rf"(?<!\w){regex.escape(text)}(?!\w)", context) if context.count(text) > 1 else None
        return whole.start() if whole else context.find(text)
    if given >= 0 and context.startswith(text, given):
        return given
    if (near := find_nearby(text, context, given)) is None:
        raise ValueError(f"`answer_start` is {given}, but the context has {show(text)} at {context.find(text)}.")
    return near
