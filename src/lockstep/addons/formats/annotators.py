"""One annotation from those that several people gave to a task in Label Studio. The majority wins, mark by mark.

A ballot is what one annotator gave. In a list of ballots the newest comes first, and so decides a tie.
"""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain, product
from typing import Any, NamedTuple, TypeVar

from lockstep.readers.columns import Request, matching

T = TypeVar("T", bound=Hashable)
Results = list[dict[str, Any]]  # of one annotation

OUTVOTED = "have annotators who disagree, and the majority wins"
TIED = "have annotators who disagree with no majority, and the newest annotation decides"
MEDIAN = "have annotators who give different numbers, and get the median"
ANSWERS = ("taxonomy", "choices", "rating", "number")  # the keys of a result about the whole text


class Region(NamedTuple):
    """Marked characters, without any spaces at their edges."""

    control: str
    start: int
    end: int
    types: str

    def overlaps(self, other: "Region") -> bool:
        return self.control == other.control and self.start < other.end and other.start < self.end


def agreed_results(annotations: list[Any], request: Request) -> tuple[Results | None, tuple[str, ...]]:
    """The results that stand, or None if nobody has annotated the task. Also a remark on any disagreement."""
    ballots, vote = _ballots(annotations), _Vote(request)
    if len(ballots) < 2 or request.annotation is None:
        return ballots[0] if ballots else None, ()
    if request.annotation in ("tags", "answers", "links"):
        others = [each for each in ballots[0] if not _region(each) and each.get("type") != "relation"]
        results = [*others, *vote.on_marks(ballots)]
    else:
        results = [*ballots[0], *vote.on_answers(ballots)]  # of a control's results, the last one counts
    return results, tuple(remark for remark in (TIED, MEDIAN, OUTVOTED) if remark in vote.remarks)[:1]


def _ballots(annotations: list[Any]) -> list[Results]:
    """Each annotator's newest results that were not cancelled. If there is a ground truth, only that counts."""
    done = [each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")]
    done = [each for each in done if each.get("ground_truth")] or done
    newest: dict[str, Any] = {}
    for number, each in enumerate(sorted(done, key=_saved_at)[::-1]):
        newest.setdefault(str(each.get("completed_by") or f"unnamed {number}"), each.get("result"))
    return [[r for r in each if isinstance(r, dict)] if isinstance(each, list) else [] for each in newest.values()]


def _saved_at(annotation: dict[str, Any]) -> tuple[float, int]:
    """An export is in no order. Where it has no times, the ids count up."""
    number = annotation["id"] if isinstance(annotation.get("id"), int) else 0
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(
            str(annotation.get("updated_at") or annotation.get("created_at"))
        ).timestamp(), number
    return 0, number


def _region(result: dict[str, Any]) -> Region | None:
    match result.get("value"):
        case dict({"start": int(start), "end": int(end)}) as value if value.keys() & {"labels", "taxonomy"}:
            text = str(value.get("text") or "")
            start, end = start + len(text) - len(text.lstrip()), end - len(text) + len(text.rstrip())
            return Region(
                str(result.get("from_name")), start, end, str(_items(value.get("labels", value.get("taxonomy"))))
            )
    return None


def _items(value: Any) -> tuple[str, ...]:
    """Choices, paths or a number, in a form that can be counted."""
    return tuple(sorted(map(json.dumps, value if isinstance(value, list) else [value])))


def _links(ballot: Results, winners: dict[Region, int | None]) -> Iterator[tuple[int | None, int | None, str]]:
    """Each link's head, tail and type. `winners` has the id of the region that stands for each marked one."""
    ends = defaultdict(list)
    for result in ballot:
        if region := _region(result):
            ends[str(result.get("id"))].append(winners[region])
    for link in (result for result in ballot if result.get("type") == "relation"):
        heads, tails = (ends[str(link.get(key))] or [None] for key in ("from_id", "to_id"))
        types = _items(link.get("labels") or None)
        if link.get("direction") != "left":
            yield from product(heads, tails, types)
        if link.get("direction") in ("left", "bi"):
            yield from product(tails, heads, types)


class _Vote:
    """The votes on one task, about those of its results that `request` reads."""

    def __init__(self, request: Request) -> None:
        self.annotation = request.annotation
        self.named = [each for each in request.columns if each.key == "label" and each.name not in (None, "label")]
        self.remarks: set[str] = set()

    def _commonest(self, votes: Sequence[T]) -> T:
        (winner, most), *others = Counter(votes).most_common()
        if others:
            self.remarks.add(TIED if others[0][1] == most else OUTVOTED)
        return winner

    def _majority(self, ballots: Sequence[Sequence[T]]) -> list[T]:
        """Those marks that most ballots have."""
        marks, sets = dict.fromkeys(chain.from_iterable(ballots)), list(map(set, ballots))
        return [mark for mark in marks if self._commonest([mark in each for each in sets])]

    def on_answers(self, ballots: list[Results]) -> Iterator[dict[str, Any]]:
        """A result for each control. Leaving a control blank is a vote only where it may have any number of choices."""
        by_control = defaultdict[tuple[str, str], dict[int, Any]](dict)
        for number, ballot in enumerate(ballots):
            for result, key in product(ballot, ANSWERS):
                if isinstance(value := result.get("value"), dict) and key in value and "start" not in value:
                    by_control[str(result.get("from_name")), key][number] = value[key]
        for (control, key), given in by_control.items():
            if self.named and not any(matching(column, [control]) for column in self.named):
                continue
            answer: Any
            if self.annotation == "values" and all(isinstance(each, int | float) for each in given.values()):
                answer = statistics.median(given.values())
                self.remarks |= {MEDIAN} if len(set(given.values())) > 1 else set()
            elif self.annotation == "labels":
                votes = [_items(given.get(number, [])) for number in range(len(ballots))]
                answer = list(map(json.loads, self._majority(votes)))
            else:
                answer = json.loads(
                    self._commonest([json.dumps(each) for each in given.values() if each != []] or ["[]"])
                )
            yield {"from_name": control, "value": {key: answer}}

    def on_marks(self, ballots: list[Results]) -> Iterator[dict[str, Any]]:
        """The regions and the links that stand, with new ids."""
        marked = [{region: each for each in ballot if (region := _region(each))} for ballot in ballots]
        results = {region: result for each in marked for region, result in each.items()}
        ids = {region: number for number, region in enumerate(self._on_regions([sorted(each) for each in marked]))}
        yield from (results[region] | {"id": number} for region, number in ids.items())
        if self.annotation == "links":
            winners = {
                region: ids[region]
                if region in ids
                else next((ids[each] for each in ids if each.overlaps(region)), None)
                for region in results
            }
            for head, tail, label in self._majority([list(_links(ballot, winners)) for ballot in ballots]):
                yield {"type": "relation", "from_id": head, "to_id": tail, "labels": [json.loads(label)]}

    def _on_regions(self, ballots: list[list[Region]]) -> Sequence[Region]:
        """Where most annotators mark something, and differ on its edges or its type, the commonest version stands."""
        if self.annotation == "answers":  # any of them is better than none
            return self._commonest(list(map(tuple, ballots)))
        winners = self._majority(ballots)
        standing = set(winners)
        for region, _ in Counter(chain.from_iterable(ballots)).most_common():
            if region in standing or any(map(region.overlaps, winners)):
                continue
            if 2 * sum(any(map(region.overlaps, ballot)) for ballot in ballots) > len(ballots):
                winners.append(region)
        return winners
