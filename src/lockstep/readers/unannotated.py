"""An empty list of labels may mean "none", or that nobody has annotated the row yet.

This is for any reader whose rows hold a list of marks, such as labels, entities or answers.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from lockstep.doc import Doc
from lockstep.readers.base import EMPTY, Record
from lockstep.readers.cells import UNLABELLED
from lockstep.readers.columns import SAMPLE_ROWS, Column, is_blank, peek

ANNOTATOR = Column("annotator")
IF_UNANNOTATED = f'If nobody has annotated them yet, skip them with `skip_labels: ["{EMPTY}"]`'
EMPTY_STRETCH = f"come one after another with nothing marked, and are taken to have nothing. {IF_UNANNOTATED}"
AT_THE_END, ELSEWHERE = 10, 30  # the fewest rows; within a file, one document's sentences may well all be empty
CHANCE = 1e-6


def by_annotator(records: Iterator[Record], fits: Callable[[Any], Any] = lambda cell: True) -> Iterator[Record]:
    """Label Studio's JSON-MIN and CSV have no label where nothing was marked, and where nobody has looked.

    The annotator's name tells the two apart, in a file whose first rows have one beside a label that `fits`.
    """
    head, records = peek(records)
    is_export = False
    with suppress(ValueError):  # the row's own error comes later, with its line
        is_export = any(fits(record.label) for record in head if not is_blank([record.others.get(ANNOTATOR.key)]))
    for record in records:
        if is_export and is_blank([record.label]):
            record.label = UNLABELLED if is_blank([record.others[ANNOTATOR.key]]) else []
        yield record


def with_empty_stretches_remarked(docs: Iterable[Doc], marks: str) -> Iterator[Doc]:
    """Remark on the rows of each empty stretch of a file that is too long to be chance, given the rows before it.

    `marks` names the part of a document that is then an empty list.
    """
    waiting: list[Doc] = []
    stretch = 0
    empty, seen = 1, 2  # the share of empty rows starts at a half
    for doc in docs:
        if getattr(doc, marks) != [] or doc.meta.unmarked is not None:  # a 0 for each label is an annotation
            yield from waiting
            yield doc
            waiting, empty, seen, stretch = [], empty + len(waiting), seen + len(waiting) + 1, 0
            continue
        waiting.append(doc)
        stretch += 1
        if stretch >= min(SAMPLE_ROWS, max(ELSEWHERE, math.log(CHANCE, empty / seen))):
            yield from map(_remarked, waiting)
            waiting = []
    is_long = stretch >= max(AT_THE_END, math.log(CHANCE, empty / seen))
    yield from map(_remarked, waiting) if is_long else waiting


def _remarked(doc: Doc) -> Doc:
    doc.meta.remarks += (EMPTY_STRETCH,)
    return doc
