"""Answers to a question, each with its place in the context."""

from typing import Any

from lockstep.readers.cells import as_label, as_text, parsed, show
from lockstep.readers.words import find_nearby

MOVED_ANSWER = "have an answer whose `answer_start` was a few characters off. It was found nearby"

Answers = list[tuple[str, int | None]]


def as_answers(cell: Any) -> Answers | None:
    if isinstance(cell, str) and (cell.strip() == "[]" or "answer_start" in cell):
        cell = [] if cell.strip() == "[]" else parsed(cell)
    if not isinstance(cell, list | dict):
        return [(text, None)] if (text := as_label(cell)) else None
    try:
        if isinstance(cell, dict) and isinstance(cell["text"], list):
            pairs = list(zip(cell["text"], cell.get("answer_start", [None] * len(cell["text"])), strict=True))
        else:
            items = [cell] if isinstance(cell, dict) else cell
            pairs = [(a["text"], a.get("answer_start")) if isinstance(a, dict) else (a, None) for a in items]
        return [(as_text(text), None if start is None else int(start)) for text, start in pairs if as_label(text)]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(f"expected answers with `text` and `answer_start`, not {show(cell)}.") from None


def located(answers: Answers, context: str) -> tuple[Answers, list[str]]:
    """The answers with their true offsets, and a remark if one had to be moved."""
    found: Answers = []
    remarks = []
    for written, start in answers:
        text = written if written in context else written.strip()
        if text not in context:
            raise ValueError(f"the answer {show(text)} is not in the context.")
        if start is None:
            start = context.find(text)
        elif start < 0 or not context.startswith(text, start):
            if (near := find_nearby(text, context, start)) is None:
                raise ValueError(
                    f"`answer_start` is {start}, but the context has {show(text)} at {context.find(text)}."
                )
            start, remarks = near, [MOVED_ANSWER]
        found.append((text, start))
    return found, remarks
