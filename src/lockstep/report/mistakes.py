"""The worst errors of a validation set, as the report shows them."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.data.feeds import TaskFeed
from lockstep.readers.rows import Words
from lockstep.report.findings import Findings
from lockstep.tasks.ranking import Ranking
from lockstep.tasks.tag_schemes import entities
from lockstep.tasks.tagging import Tagging
from lockstep.terminal import figure

MAX_TEXT = 400  # characters of a text
MAX_LABELS = 30  # of one side of a multi-label error
CONTEXT, MAX_WORDS = 12, 100  # words around each wrong tag, and in all

Span = tuple[str, int, int]  # a label, its first word and its last word


class Piece(NamedTuple):
    """A stretch of one side of an error: plain text, a label, or text with its label."""

    text: str = ""
    label: str | None = None
    wrong: bool = False  # the other side lacks it


def quoted_errors(findings: Findings, feed: TaskFeed) -> list[dict[str, Any]]:
    """Each error's `where`, `text` and `confidence`, and its `true` and `predicted` pieces.

    The texts come from the file again, as they were written. For tags, the pieces hold the text.
    """
    task, wanted = findings.task, {mistake.row for mistake in findings.worst}
    rows = {index: row for index, row in enumerate(islice(feed.rows, max(wanted, default=-1) + 1)) if index in wanted}
    errors = []
    for _, index, truth, prediction, confidence in findings.worst:
        row = rows[index]
        text = " ‖ ".join(" ".join(value) if isinstance(value, list) else str(value) for value in row.values[:-1])
        if task.head == "token" and isinstance(row.values[0], list):
            by_entity = isinstance(task, Tagging) and task.entities
            text, sides = "", highlighted(row.values[0], truth, prediction, by_entity)
        elif isinstance(task, Ranking):
            chosen = (task.candidates(row)[task.label_ids.get(side, side)] for side in (truth, prediction))
            text, sides = row.values[0], [[Piece(_cut(candidate))] for candidate in chosen]
        elif task.labels:
            sides = [_labels(truth, prediction), _labels(prediction, truth)]
        else:
            sides = [[Piece(_cut(side))] for side in (truth, prediction)]
        where = f"{Path(row.file).name}:{row.line}"
        errors.append(
            {"where": where, "text": _cut(text), "confidence": confidence, "true": sides[0], "predicted": sides[1]}
        )
    return errors


def highlighted(
    words: list[str], truth: Sequence[str], prediction: Sequence[str], by_entity: bool
) -> list[list[Piece]]:
    """The sentence twice: with its true tags and with the predicted ones.

    All entities are marked, or without `by_entity` the words whose tag is wrong. Words far from an error are left out.
    """
    wrong = [position for position, (one, other) in enumerate(zip(truth, prediction, strict=True)) if one != other]
    near = {position + shift for position in wrong for shift in range(-CONTEXT, CONTEXT + 1)}
    shown = set(sorted(position for position in near if 0 <= position < len(words))[:MAX_WORDS])
    true, predicted = (
        entities(tags) if by_entity else {(str(tags[position]), position, position) for position in wrong}
        for tags in (truth, prediction)
    )
    return [_marked(words, shown, true, predicted), _marked(words, shown, predicted, true)]


def _marked(words: list[str], shown: set[int], spans: set[Span], others: set[Span]) -> list[Piece]:
    spaced = [f" {word}" for word in words]
    if isinstance(words, Words):  # raw text keeps its own spacing
        ends = [end for _, end in words.offsets]
        spaced = [words.text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    starts = {span[1]: span for span in spans}
    pieces: list[Piece] = []
    position, skipping = 0, False
    while position < len(words):
        span = starts.get(position)
        stop = span[2] + 1 if span else position + 1
        text, hidden = "".join(spaced[position:stop]), shown.isdisjoint(range(position, stop))
        if hidden:
            pieces += [] if skipping else [Piece(" …")]
        elif span:
            pieces += [Piece(" " * text[:1].isspace()), Piece(_cut(text.lstrip()), span[0], span not in others)]
        else:
            pieces.append(Piece(_cut(text)))
        position, skipping = stop, hidden
    return pieces


def _labels(side: Any, other: Any) -> list[Piece]:
    if not isinstance(side, list):
        return [Piece(label=_cut(side), wrong=True)]
    pieces = [Piece(label=_cut(label), wrong=label not in other) for label in side]
    pieces.sort(key=lambda piece: not piece.wrong)
    return pieces[:MAX_LABELS] + [Piece("…")] * (len(pieces) > MAX_LABELS)


def _cut(value: Any) -> str:
    if isinstance(value, float):
        return figure(value)
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "…"
