"""The likeliest sequence of tags that keeps the rules of its scheme."""

from collections.abc import Callable, Sequence

import numpy as np

from lockstep.tasks.tag_schemes import may_follow


def allowed_moves(tags: Sequence[str], rules: Sequence[Callable[[str, str], bool]] = (may_follow,)) -> np.ndarray:
    """0 where all `rules` let the column's tag follow the row's, else minus infinity.

    The last row is the start of the sentence, and the last column is its end.
    """
    tags = [*tags, "O"]
    return np.array([[0 if all(rule(before, tag) for rule in rules) else -np.inf for tag in tags] for before in tags])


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
