"""The ways in which two spans can overlap. A prediction keeps to those that the training data has."""

from bisect import bisect_left, insort
from collections.abc import Collection, Mapping
from typing import NamedTuple

Range = tuple[int, int, str]  # a span's start, its end and its type, in characters or in words
WAYS = NESTED, CROSSING, SEVERAL_TYPES = ("nested", "crossing", "several_types")


def ways_in(spans: Collection[Range]) -> set[str]:
    """The ways in which these distinct `spans` overlap."""
    ranges = sorted({span[:2] for span in spans}, key=lambda each: (each[0], -each[1]))
    ways = {SEVERAL_TYPES} if len(ranges) < len(spans) else set()
    furthest, open_ends = 0, list[int]()  # of the earlier ranges
    for start, end in ranges:
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        if end <= furthest:
            ways.add(NESTED)
        if open_ends and open_ends[-1] < end:
            ways.add(CROSSING)
        furthest = max(furthest, end)
        open_ends.append(end)
    return ways


class Overlaps(NamedTuple):
    """Which spans may stand together in a prediction.

    Attributes:
        forbidden: The ways of overlapping that the training data lacks.
        marked_together: The types that the task's data has, and those of each earlier model that it is an update of.
            Two types that were never marked in the same data may overlap in any way, since nothing speaks against it.
    """

    forbidden: set[str]
    marked_together: list[set[str]]

    def likeliest(self, scores: Mapping[Range, float]) -> list[Range]:
        """The spans, without those that overlap a likelier one in a forbidden way."""
        if not self.forbidden:
            return list(scores)
        kept: list[Range] = []
        widest = max((end - start for start, end, _ in scores), default=0)
        for span in sorted(scores, key=lambda span: (-scores[span], span)):
            near = kept[bisect_left(kept, (span[0] - widest,)) : bisect_left(kept, (span[1],))]
            if not any(self._clash(span, other) for other in near if other[1] > span[0]):
                insort(kept, span)
        return kept

    def _clash(self, one: Range, other: Range) -> bool:
        is_forbidden = not self.forbidden.isdisjoint(ways_in([one, other]))
        return is_forbidden and any(one[2] in types and other[2] in types for types in self.marked_together)
