"""Tag schemes: the entities that tags mark, and the likeliest tags that keep a scheme's rules.

The schemes are IO, IOB1, IOB2, IOE, BIOES, BILOU, BMES, and types with no prefix.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.doc import Doc
from lockstep.readers.tag_roles import OUTSIDE, role_and_type, role_match
from lockstep.tasks.labels import Statistics

NOISE = 0.01  # share of entities that may break a rule by mistake


def mark_entities(counts: Mapping[str, float]) -> bool:
    """Whether tags that occur this often mark entities, and are not classes of words such as parts of speech."""
    if all(tag.lstrip("-").isdecimal() for tag in counts):
        return False
    matches = [role_match(tag) for tag in counts if tag not in OUTSIDE]
    roles = {match["role"].upper() if match else "" for match in matches}
    commonest = max(counts, key=lambda tag: counts[tag])
    return ("" not in roles and bool(roles & set("BIES"))) or commonest in ("O", "o")


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """(type, first word, last word) of each entity, by the lenient rules of the CoNLL script."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for position, (role, kind) in enumerate(map(role_and_type, tags)):
        if role in "IE" and kind == open_type:
            found[-1] = (kind, found[-1][1], position)
        elif role != "O":
            found.append((kind, position, position))
        open_type = kind if role in "BI" else None
    return set(found)


def _continues(before: str, tag: str) -> bool:
    (role_before, type_before), (role, kind) = role_and_type(before), role_and_type(tag)
    return role_before in "BI" and role in "IE" and type_before == kind


def may_follow(before: str, tag: str) -> bool:
    """The rule of schemes that mark beginnings: `I-x` and `E-x` only continue a `B-x` or an `I-x`."""
    return role_and_type(tag)[0] not in "IE" or _continues(before, tag)


def may_precede(tag: str, after: str) -> bool:
    """The rule of schemes that mark ends: a `B-x` or an `I-x` goes on with an `I-x` or an `E-x`."""
    return role_and_type(tag)[0] not in "BI" or _continues(tag, after)


def allowed_moves(tags: Sequence[str], rules: Sequence[Callable[[str, str], bool]] = (may_follow,)) -> np.ndarray:
    """0 where all `rules` let the column's tag follow the row's, else minus infinity.

    The last row is the start of the sentence, and the last column is its end.
    """
    tags = [*tags, "O"]
    return np.array([[0 if all(rule(before, tag) for rule in rules) else -np.inf for tag in tags] for before in tags])


@dataclass
class SchemeStatistics(Statistics):
    """Which rules the training data keeps. They tell its scheme."""

    opens_inside: int = 0  # rows in which an entity begins with I-
    marks_end: int = 0  # rows in which an entity ends with E- or S-
    leaves_open: int = 0  # rows in which an entity ends with B- or I-

    def add(self, doc: Doc) -> None:
        tags = doc.tags or []
        self.opens_inside += not all(map(may_follow, ["O", *tags], tags))
        self.marks_end += any(role_and_type(tag)[0] in "ES" for tag in tags)
        self.leaves_open += not all(map(may_precede, tags, [*tags[1:], "O"]))

    def moves(self, tags: Sequence[str], counts: Mapping[str, int]) -> np.ndarray | None:
        """`allowed_moves` under the rules that hold in data with these `counts` of tags. None if no rule holds."""
        rules = list[Callable[[str, str], bool]]()
        opened = sum(count for tag, count in counts.items() if role_and_type(tag)[0] in "BS")
        if self.opens_inside <= NOISE * opened:
            rules.append(may_follow)
        if self.marks_end and self.leaves_open <= NOISE * self.marks_end:
            rules.append(may_precede)
        return allowed_moves(tags, rules) if rules else None


def best_path(log_probs: np.ndarray, moves: np.ndarray | None) -> list[int]:
    """Viterbi's search over [words, tags], unless each word's own best tag is already allowed."""
    greedy = log_probs.argmax(-1).tolist()
    if moves is None or not greedy or moves[[-1, *greedy], [*greedy, -1]].min() == 0:
        return greedy
    totals, origins = log_probs[0] + moves[-1, :-1], []
    for word in log_probs[1:]:
        options = totals[:, None] + moves[:-1, :-1]
        origins.append(options.argmax(0))
        totals = options.max(0) + word
    path = [int((totals + moves[:-1, -1]).argmax())]
    for origin in reversed(origins):
        path.append(int(origin[path[-1]]))
    return path[::-1]
