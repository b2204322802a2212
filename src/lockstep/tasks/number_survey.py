"""The part of a survey that is about numbers: regression's targets, and the grades of a query's candidates."""

import math
from dataclasses import dataclass

from lockstep.errors import InputError
from lockstep.readers.rows import Row
from lockstep.tasks.survey import Survey


@dataclass
class _Moments:
    """Welford's running mean and variance, with weights."""

    rows: int = 0
    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, value: float, row: Row) -> None:
        self.rows += 1
        if not row.weight:
            return
        self.weight += row.weight
        change = value - self.mean
        self.mean += row.weight * change / self.weight
        self.squares += row.weight * change * (value - self.mean)
        if not math.isfinite(self.squares):
            raise InputError(f"{row.where}: {value:g} is too large a number to learn from.")

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.weight) if self.weight else 0.0


class NumberSurvey:
    """Takes each labelled row. A label is a target, a tuple of targets, a list of grades, or else of no interest."""

    def __init__(self) -> None:
        self.targets: list[_Moments] = []
        self.grades: list[float] = []  # the lowest and the highest

    def add(self, row: Row) -> None:
        match row.values[-1]:
            case float(value):
                self._add_targets((value,), row)
            case tuple([float() | None, *_]) as values:
                self._add_targets(values, row)
            case [float(), *_] as grades:
                known = [*self.grades, *grades]
                self.grades = [min(known), max(known)]

    def _add_targets(self, values: tuple[float | None, ...], row: Row) -> None:
        self.targets = self.targets or [_Moments() for _ in values]
        if len(values) != len(self.targets):
            raise InputError(f"{row.where}: {len(values)} number(s), where earlier rows have {len(self.targets)}.")
        for target, value in zip(self.targets, values, strict=True):
            if value is not None:
                target.add(value, row)

    def record(self, found: Survey) -> None:
        found.grades = self.grades
        if len(self.targets) == 1:
            found.mean, found.std = self.targets[0].mean, self.targets[0].std
        else:
            found.means = [target.mean for target in self.targets]
            found.stds = [target.std for target in self.targets]
            found.rows_per_target = [target.rows for target in self.targets]
