"""The base of the kinds with marks in raw text. They cut it into words as their training data was cut."""

from dataclasses import replace
from typing import Any, ClassVar

from lockstep.addons.raw_text.bad_marks import FITTING, LOST_ANSWER, MISSED, WIDENED, BadMarks, MarkStatistics
from lockstep.addons.raw_text.word_parts import Cutter, common_places, is_affix, places_of_edges
from lockstep.addons.raw_text.words import split_words, widened_to
from lockstep.doc import Doc, Link, Offsets, Span
from lockstep.errors import InputError
from lockstep.readers.unannotated import EMPTY_STRETCH, IF_UNANNOTATED
from lockstep.tasks.base import Task
from lockstep.tasks.labels import ENOUGH_ROWS, Doubt, Survey, surveyed_rows


class CutsText(Task):
    """A kind whose `statistics` are `MarkStatistics`.

    Attributes:
        cutter: Cuts words into parts, where entities begin or end inside words.
        widens: Whether an edge inside a word is a slip. It is not in data that leaves out endings or prefixes.
    """

    statistics: Any
    span_is: ClassVar[str] = "span"  # what messages call one

    def settle_words(self) -> None:
        statistics = self.statistics
        places = common_places(statistics.places, statistics.whole_edges, surveyed_rows(self.spec, self.survey))
        self.cutter = Cutter(self.decided.of_kind.setdefault("cuts", places))
        self.widens = bool(statistics.spans) and not any(map(is_affix, [*places, *self.cutter.places]))

    def cut(self, text: str) -> list[Offsets]:
        """The words of raw text, in parts where the training data calls for that."""
        return self.cutter.parts(text, split_words(text))

    def widened(self, doc: Doc) -> Doc:
        """A labelled document, whose spans and links keep to whole words if the training data does."""
        if not (self.widens and (inside := [span for span in doc.spans or () if places_of_edges(doc.text, span)])):
            return doc
        words = self.cut(doc.text)
        whole = {span: Span(*widened_to(words, span.start, span.end), span.label) for span in inside}
        links = {
            Link(whole.get(each.head, each.head), whole.get(each.tail, each.tail), each.label)
            for each in doc.links or ()
        }
        spans = dict.fromkeys(whole.get(span, span) for span in doc.spans or ())
        return replace(doc, spans=list(spans), links=doc.links and sorted(links))

    def bad_marks(self, survey: Survey) -> BadMarks:
        """An update's statistics also have counts of earlier data. Those come with no example, and are left out."""
        statistics, found = MarkStatistics.of(survey), dict[str, tuple[int, str]]()
        for key, first in statistics.first_seen.items():
            if key in statistics.problems:
                found[key] = statistics.problems[key], first
            elif key in statistics.inside_words and not all(map(self.cutter.cuts_at, key.split(" "))):
                problem = WIDENED if self.widens else MISSED
                count, first = found.get(problem, (0, first))
                found[problem] = count + statistics.inside_words[key], first
        skipped = survey.skipped_for.get(LOST_ANSWER, 0), survey.first_seen.get(LOST_ANSWER, "")
        return BadMarks(self.name, self.span_is, statistics, found, skipped)

    def check_marks(self, found: Survey) -> list[str]:
        """Warn of a set's few bad marks, or refuse its many. `doubts` stops training data that has many."""
        is_training, bad = found is self.survey, self.bad_marks(found)
        is_read_anew = FITTING in bad.statistics.first_seen and FITTING not in self.statistics.first_seen
        if not (is_training or is_read_anew) and found.fingerprint == self.survey.fingerprint:
            return []  # a holdout is counted with its whole file, unless `offsets` has changed since training
        if not self.spec.accept_doubts and (reason := bad.reason_to_stop()):
            if is_training:
                return []
            if is_read_anew:
                reason += " It holds for all the task's sets, so in `train` their files must count alike."
            raise InputError(f"{reason} To score the set as it is, set tasks.{self.name}.accept_doubts: true.")
        return [bad.warning()] if bad.found else []

    def doubts_about_marks(self) -> list[Doubt]:
        reason = self.bad_marks(self.survey).reason_to_stop()
        return [Doubt("marks", reason, grave=True)] if reason else []

    def doubts_about_spans(self) -> list[Doubt]:
        doubts = self.doubts_about_marks()
        empty, rows = self.statistics.without_entities, surveyed_rows(self.spec, self.survey)
        if empty >= ENOUGH_ROWS and empty > rows / 2 and EMPTY_STRETCH not in self.survey.remarks:
            doubts.append(Doubt("labels", f"{empty:,} of {rows:,} rows have no entity. {IF_UNANNOTATED}."))
        return doubts
