"""The base of the kinds that learn from a query and its candidates."""

from dataclasses import dataclass, field
from typing import Any

from lockstep.doc import Doc
from lockstep.tasks import survey
from lockstep.tasks.long_inputs import ReadsInWindows


class QueryTask(ReadsInWindows):
    grouped_by = "query"

    @dataclass
    class Statistics(survey.Statistics):
        grades: list[float] = field(default_factory=list)  # the lowest and the highest
        graded: int = 0  # queries with a grade other than 0, 1 and -1
        fractional: int = 0  # queries with a grade that is no whole number
        unranked: int = 0  # queries whose candidates all have the same grade

        def add(self, doc: Doc) -> None:
            if grades := {grade for _, grade in doc.candidates or () if grade is not None}:
                self.grades = [min(grades.union(self.grades)), max(grades.union(self.grades))]
                self.graded += not grades <= {-1, 0, 1}
                self.fractional += not all(grade.is_integer() for grade in grades)
                self.unranked += len(grades) == 1

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.statistics = self.Statistics.of(self.survey)
