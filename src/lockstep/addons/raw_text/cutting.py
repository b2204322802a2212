"""The base of the kinds that cut raw text into words as their training data was cut."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lockstep.addons.raw_text.word_parts import Cutter, common_places, places_of_edges
from lockstep.addons.raw_text.words import split_words
from lockstep.doc import Doc, Offsets
from lockstep.readers.unannotated import EMPTY_STRETCH, IF_UNANNOTATED
from lockstep.tasks.base import Task
from lockstep.tasks.labels import ENOUGH_ROWS, Doubt, Statistics, surveyed_rows


@dataclass
class MarkStatistics(Statistics):
    with_spans: int = 0  # rows whose file gives character spans
    without_entities: int = 0  # those of them that have none
    places: dict[str, int] = field(default_factory=Counter)  # inside words, at which entities begin or end
    first_seen: dict[str, str] = field(default_factory=dict)  # the first file and line with a span's edge at each place

    def add(self, doc: Doc) -> None:
        if doc.spans is None:
            return
        self.with_spans += 1
        self.without_entities += not doc.spans
        for place in places_of_edges(doc.text, doc.words or split_words(doc.text), doc.spans):
            self.places[place] += 1
            self.first_seen.setdefault(place, doc.meta.where)


class CutsText(Task):
    """A kind whose `statistics` are `MarkStatistics`.

    Attributes:
        cutter: Cuts words into parts, where entities begin or end inside words.
    """

    statistics: Any

    def settle_words(self) -> None:
        places = common_places(self.statistics.places, surveyed_rows(self.spec, self.survey))
        self.cutter = Cutter(self.decided.of_kind.setdefault("cuts", places))

    def cut(self, text: str) -> list[Offsets]:
        """The words of raw text, in parts where the training data calls for that."""
        return self.cutter.parts(text, split_words(text))

    def uncut_edges(self, found: MarkStatistics) -> list[str]:
        """A warning about the spans that begin or end inside a part of a word."""
        if not (missed := [place for place in found.first_seen if not self.cutter.cuts_at(place)]):
            return []
        places = sum(found.places[place] for place in missed)
        return [
            f"{found.first_seen[missed[0]]}: a span starts or ends inside a word, at a place that is too rare in "
            f"training to cut words at. It counts as missed. Such places: {places:,}."
        ]

    def doubts_about_spans(self) -> list[Doubt]:
        empty, rows = self.statistics.without_entities, surveyed_rows(self.spec, self.survey)
        if empty >= ENOUGH_ROWS and empty > rows / 2 and EMPTY_STRETCH not in self.survey.remarks:
            return [Doubt("labels", f"{empty:,} of {rows:,} rows have no entity. {IF_UNANNOTATED}.")]
        return []
