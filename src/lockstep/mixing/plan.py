"""The plan: a pure function from seed and step to a task and its examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lockstep.errors import InputError, suggest
from lockstep.mixing.policies import Policy, Temperature
from lockstep.seeds import generator_for

BLOCK = 64  # steps within which each task gets its share, give or take one
CHUNK = 64 * BLOCK  # steps planned at a time
GOLDEN = (math.sqrt(5) - 1) / 2


@lru_cache(maxsize=256)
def _shuffled(seed: int, task: str, rows: int) -> dict[int, np.ndarray]:
    """A slot for a task's current order, so that finished passes are not kept."""
    return {}


@dataclass(frozen=True)
class Draw:
    """One global batch: places `start` to `stop` of one pass over a task."""

    task: str
    rows: int
    start: int
    stop: int
    pass_index: int = 0
    seed: int | None = None  # None keeps the data's own order, as evaluation does

    @property
    def ids(self) -> np.ndarray:
        if self.seed is None:
            return np.arange(self.start, self.stop)
        order = _shuffled(self.seed, self.task, self.rows)
        if self.pass_index not in order:
            order.clear()
            generator = generator_for(self.seed, "order", self.task, self.pass_index)
            order[self.pass_index] = generator.permutation(self.rows)
        return order[self.pass_index][self.start : self.stop].copy()


class Plan:
    """`plan[step]` is that step's `Draw`. It reads no data and knows nothing of ranks.

    Tasks in `probs` get that share of the steps, and `policy` divides the rest among the others.
    `steps` defaults to one epoch.
    """

    def __init__(
        self,
        rows: Mapping[str, int],
        batch_size: int | Mapping[str, int],
        *,
        probs: Mapping[str, float] | None = None,
        policy: Policy | None = None,
        seed: int = 0,
        steps: int | None = None,
    ) -> None:
        self.tasks = sorted(rows)
        self.rows = dict(rows)
        self.batch_size = dict(batch_size) if isinstance(batch_size, Mapping) else dict.fromkeys(rows, batch_size)
        self.probs = _checked(probs or {}, self.tasks)
        self.policy = policy or Temperature()
        self.seed = seed
        self.active = [task for task in self.tasks if self._can_be_drawn(task)]
        for task in self.active:
            if self.rows[task] < 1 or self.batch_size[task] < 1:
                raise InputError(f"Task {task!r} needs at least one row and a batch size of at least 1.")
        self.epoch_steps = sum(self.batches(task) for task in self.active)
        self.steps = self.epoch_steps if steps is None else steps
        self._sizes = {t: self.rows[t] / self.batch_size[t] for t in self.active if t not in self.probs}
        self._chunks: list[np.ndarray] = []  # each step's task number
        self._taken = [np.zeros(len(self.tasks), dtype=np.int64)]  # steps per task before each chunk

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Draw:
        if not 0 <= step < self.steps:
            raise IndexError(f"step {step} is outside a plan of {self.steps} steps")
        task = self.tasks[self._chunk(step // CHUNK)[step % CHUNK]]
        pass_index, batch = divmod(self.counts(step)[task], self.batches(task))
        start = batch * self.batch_size[task]
        stop = min(start + self.batch_size[task], self.rows[task])
        return Draw(task, self.rows[task], start, stop, pass_index, self.seed)

    def batches(self, task: str) -> int:
        """Steps in one pass over `task`."""
        return math.ceil(self.rows[task] / self.batch_size[task])

    def counts(self, step: int) -> dict[str, int]:
        """How many of the steps before `step` each task takes."""
        index, within = divmod(step, CHUNK)
        recent = np.bincount(self._chunk(index)[:within], minlength=len(self.tasks))
        return dict(zip(self.tasks, (self._taken[index] + recent).tolist(), strict=True))

    def shares(self, step: int) -> list[float]:
        """Each task's probability at `step`, in the order of `self.tasks`."""
        shares = dict(self.probs)
        if self._sizes:
            weights = self.policy(self._sizes, step, self.steps)
            total = sum(weights.values())
            if not 0 < total < math.inf or min(weights.values()) < 0 or set(weights) - set(self._sizes):
                raise InputError(
                    f"mixing: at step {step} the policy gave {dict(weights)}. It must give weights of 0 or"
                    f" more, not all 0, to tasks among {sorted(self._sizes)}."
                )
            rest = 1 - sum(self.probs.values())
            shares |= {task: rest * weight / total for task, weight in weights.items()}
        return [shares.get(task, 0.0) for task in self.tasks]

    def mean_shares(self) -> dict[str, float]:
        """Each task's probability, averaged over the run."""
        return dict(zip(self.tasks, self._share_table(range(self.steps)).mean(axis=0).tolist(), strict=True))

    def _share_table(self, steps: range) -> np.ndarray:
        """A row of shares per step, or a single row if they never change."""
        if getattr(self.policy, "constant", False) or not self._sizes:
            steps = range(1)
        return np.array([self.shares(min(step, self.steps - 1)) for step in steps])

    def _can_be_drawn(self, task: str) -> bool:
        return self.probs[task] > 0 if task in self.probs else sum(self.probs.values()) < 1 - 1e-9

    def _chunk(self, index: int) -> np.ndarray:
        while len(self._chunks) <= index:
            chunk = self._plan_chunk(len(self._chunks))
            self._chunks.append(chunk)
            self._taken.append(self._taken[-1] + np.bincount(chunk, minlength=len(self.tasks)))
        return self._chunks[index]

    def _plan_chunk(self, index: int) -> np.ndarray:
        # Each block lays evenly spaced points over the tasks' shares and visits them in a random order.
        # The points move by the golden ratio from block to block, so a rare task's turn comes steadily.
        blocks = np.arange(index * CHUNK // BLOCK, (index + 1) * CHUNK // BLOCK)
        shifts = (generator_for(self.seed, "shift").random() + blocks * GOLDEN) % 1
        order = generator_for(self.seed, "tasks", index).permuted(np.tile(np.arange(BLOCK), (len(blocks), 1)), axis=1)
        points = ((order + shifts[:, None]) / BLOCK).reshape(-1, 1)
        edges = self._share_table(range(index * CHUNK, (index + 1) * CHUNK)).cumsum(axis=1)
        return (points >= edges / edges[:, -1:]).sum(axis=1).astype(np.uint16)


def _checked(probs: Mapping[str, float], tasks: list[str]) -> dict[str, float]:
    """The given probabilities, normalised if every task has one."""
    if not tasks:
        raise InputError("There are no tasks to train on.")
    for task, prob in probs.items():
        if task not in tasks:
            raise InputError(f"There is a probability for {task!r}, which is no task. {suggest(task, tasks)}")
        if not 0 <= prob < math.inf:
            raise InputError(f"tasks.{task}.prob is {prob}; it must be 0 or more.")
    total = math.fsum(probs.values())
    if len(probs) == len(tasks):
        if total == 0:
            raise InputError("Every task has prob 0, so there is nothing to train on.")
        return {task: probs[task] / total for task in tasks}
    if total > 1 + 1e-9:
        keys = ", ".join(f"tasks.{task}.prob" for task in probs)
        raise InputError(f"{keys}: {total:g} in all is over 1. Lower it, or give every task a prob.")
    return {task: probs[task] for task in sorted(probs)}
