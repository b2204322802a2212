"""The score of links between the file's own entities."""

from collections.abc import Iterator
from typing import Any

from lockstep.tasks.scores import RowStates, SetF1


class GivenEntitiesF1(SetF1):
    def row_states(self, predicted: Any, true: Any, given: Any) -> Iterator[RowStates]:  # type: ignore[override]
        return super().row_states(given, true)
