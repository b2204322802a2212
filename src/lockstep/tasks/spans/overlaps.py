"""The ways in which two spans can overlap. A prediction keeps to those that the training data has."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from lockstep.readers.rows import Span

# Traits of a row
NESTED, CROSSING, SEVERAL_TYPES = "has a span inside another", "has spans that cross", "has a span of several types"
WAYS = {NESTED, CROSSING, SEVERAL_TYPES}


def _way(one: Span, other: Span) -> str:
    """How two spans that share something overlap."""
    if one[:2] == other[:2]:
        return SEVERAL_TYPES
    return NESTED if (one[0] - other[0]) * (one[1] - other[1]) <= 0 else CROSSING


def ways_in(spans: Iterable[Span]) -> set[str]:
    """The ways in which `spans` overlap."""
    ways: set[str] = set()
    unfinished: list[Span] = []
    for span in sorted(spans):
        unfinished = [other for other in unfinished if other[1] > span[0]]
        ways.update(_way(span, other) for other in unfinished)
        unfinished.append(span)
    return ways


def likeliest(scores: Mapping[Span, float], forbidden: Container[str]) -> list[Span]:
    """The spans, without those that overlap a likelier one in a `forbidden` way. Their offsets count words."""
    kept = []
    over_word: defaultdict[int, list[Span]] = defaultdict(list)
    for span in sorted(scores, key=lambda span: (-scores[span], span)):
        words = range(span[0], span[1])
        if not any(_way(span, other) in forbidden for other in set().union(*(over_word[word] for word in words))):
            kept.append(span)
            for word in words:
                over_word[word].append(span)
    return kept
