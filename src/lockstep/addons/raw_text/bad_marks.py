"""One policy for bad marks, whether they are entities, links or answers.

A few are slips, which are widened to the word, moved or dropped, and counted in one warning. Many mean that the file is
misread, and stop the run. A reader leaves each mark's problem in `Doc.extras`, and the survey counts them.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.addons.raw_text.word_parts import exceeds, places_of_edges, whole_edges
from lockstep.doc import Doc
from lockstep.tasks.labels import Statistics

FEW = 0.05  # the share of a set's spans, or of its links, that may be slips
PROBLEMS, FITTING = "problems", "fitting offsets"  # keys of `Doc.extras`
MOVED, NO_WORD, NO_TYPE, NOT_FOUND, LOOSE_END = "moved", "no word", "no type", "not found", "loose end"
WIDENED, MISSED = "widened", "missed"  # the task finds these, as it knows where words are cut
LOST_ANSWER = "an answer that was not found in the context"  # why a row is skipped

_SET_OFFSETS = (
    "Check {key}.offsets, which says what the numbers count: characters, utf16 or words, with _inclusive if an end is "
    "the last one and not one past it. If none fits, the texts may have been edited since they were marked"
)


class _Problem(NamedTuple):
    cause: str
    outcome: str
    remedy: str | None  # None if any number of them is harmless


_PROBLEMS = {
    WIDENED: _Problem("with an edge inside a word", "widened to the word", _SET_OFFSETS),
    MISSED: _Problem("with an edge where words are not cut", "counted as missed", None),
    MOVED: _Problem("with offsets that miss the quoted text", "moved to it", None),
    NO_WORD: _Problem("with no word at the offsets", "dropped", _SET_OFFSETS),
    NO_TYPE: _Problem("with no type", "dropped", "Give each span a `label`"),
    NOT_FOUND: _Problem("whose text was not found", "dropped", "Check that {key}.text names the marked texts"),
    LOOSE_END: _Problem(
        "with an end that is no entity", "dropped", "An end is an entity's `id`, or else its place in the list, from 0"
    ),
}


def add_problem(doc: Doc, problem: str, example: str) -> None:
    doc.extras.setdefault(PROBLEMS, []).append([problem, example])


@dataclass
class MarkStatistics(Statistics):
    with_spans: int = 0  # rows whose file gives spans
    without_entities: int = 0  # those of them that have none
    spans: int = 0  # these two count the dropped ones too
    linked: int = 0
    problems: dict[str, int] = field(default_factory=Counter)  # the marks that a reader has moved or dropped
    places: dict[str, int] = field(default_factory=Counter)  # inside words, at which entities begin or end
    inside_words: dict[str, int] = field(default_factory=Counter)  # spans by their one or two places, with a space
    whole_edges: dict[str, int] = field(default_factory=Counter)  # the other edges, by the letter there
    first_seen: dict[str, str] = field(default_factory=dict)  # an example of each of `problems` and `inside_words`

    def add(self, doc: Doc) -> None:
        if doc.spans is None:
            return
        self.with_spans += 1
        self.without_entities += not doc.spans
        self.spans += len(doc.spans)
        self.linked += len(doc.links or ())
        if FITTING in doc.extras:
            self.first_seen.setdefault(FITTING, f"the spans of {doc.meta.file} look misread. {doc.extras[FITTING]}")
        for problem, example in doc.extras.get(PROBLEMS, ()):
            self.spans += problem not in (MOVED, LOOSE_END)
            self.linked += problem == LOOSE_END
            self.problems[problem] += 1
            self.first_seen.setdefault(problem, f"{doc.meta.where}, {example}")
        for span in doc.spans:
            places = places_of_edges(doc.text, span)
            for counts, keys in ((self.places, places), (self.whole_edges, whole_edges(doc.text, span))):
                for key in keys:
                    counts[key] += 1
            if places:
                self.inside_words[" ".join(places)] += 1
                example = doc.text[span.start : span.end][-40:]
                self.first_seen.setdefault(" ".join(places), f"{doc.meta.where}, {example!r}")


class BadMarks(NamedTuple):
    """Those of one set.

    Attributes:
        task: Its name.
        noun: What the task calls a span.
        statistics: Of the set.
        found: For each problem, how many marks have it, and the first.
        skipped: The same for the rows that have lost their only answer, and have a warning of their own.
    """

    task: str
    noun: str
    statistics: MarkStatistics
    found: Mapping[str, tuple[int, str]]
    skipped: tuple[int, str]

    def warning(self) -> str:
        parts = (
            f"{self._counted(problem, count)}, {_PROBLEMS[problem].outcome} (the first: {first})"
            for problem, (count, first) in self.found.items()
        )
        return f"{self.task} has {'; '.join(parts)}."

    def reason_to_stop(self) -> str | None:
        if fitting := self.statistics.first_seen.get(FITTING):
            return f"{fitting}. Set that in tasks.{self.task}."
        harmful = {problem: each for problem, each in self.found.items() if _PROBLEMS[problem].remedy}
        count, first = harmful.get(NOT_FOUND, (0, self.skipped[1]))
        harmful[NOT_FOUND] = count + self.skipped[0], first
        of_links = {LOOSE_END: harmful.pop(LOOSE_END, (0, ""))}
        for found in (harmful, of_links):
            worst, (count, first) = max(found.items(), key=lambda item: item[1])
            if exceeds(sum(count for count, _ in found.values()), FEW, self._among(worst)):
                remedy = str(_PROBLEMS[worst].remedy).format(key=f"tasks.{self.task}")
                return f"there are too many bad marks for slips: {self._counted(worst, count)} ({first}). {remedy}."
        return None

    def _among(self, problem: str) -> int:
        return self.statistics.linked if problem == LOOSE_END else self.statistics.spans + self.skipped[0]

    def _counted(self, problem: str, count: int) -> str:
        noun = "link" if problem == LOOSE_END else self.noun
        return f"{count:,} of {self._among(problem):,} {noun}s {_PROBLEMS[problem].cause}"
