"""The likeliest sequence of tags in which no entity starts in the middle."""

from collections.abc import Sequence

import numpy as np


def may_follow(before: str, tag: str) -> bool:
    """`I-x` and `E-x` only continue a `B-x` or an `I-x`."""
    return tag[:1] not in ("I", "E") or (before[:1] in ("B", "I") and before[1:] == tag[1:])


def allowed_moves(tags: Sequence[str]) -> np.ndarray:
    """0 where the column's tag may follow the row's, else minus infinity. The last row is the start."""
    return np.array([[0 if may_follow(before, tag) else -np.inf for tag in tags] for before in [*tags, "O"]])


def best_path(log_probs: np.ndarray, moves: np.ndarray | None) -> list[int]:
    """Viterbi's search over [words, tags], unless each word's own best tag is already allowed."""
    greedy = log_probs.argmax(-1).tolist()
    if moves is None or not greedy or moves[[-1, *greedy[:-1]], greedy].min() == 0:
        return greedy
    totals, origins = log_probs[0] + moves[-1], []
    for word in log_probs[1:]:
        options = totals[:, None] + moves[:-1]
        origins.append(options.argmax(0))
        totals = options.max(0) + word
    path = [int(totals.argmax())]
    for origin in reversed(origins):
        path.append(int(origin[path[-1]]))
    return path[::-1]
