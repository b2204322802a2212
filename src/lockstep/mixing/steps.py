"""From a draw to this rank's micro-batches, in one pool of loader workers for all tasks."""

import gc
import heapq
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from lockstep.errors import LockstepError
from lockstep.mixing.feeds import Feed, GlobalBatch
from lockstep.mixing.plan import Draw

T = TypeVar("T")


def balance(costs: Sequence[int], bins: int, capacity: int) -> list[list[int]]:
    """Deal positions into bins of at most `capacity`, costliest first, each to the lightest bin with room."""
    contents: list[list[int]] = [[] for _ in range(bins)]
    lightest = [(0, index) for index in range(bins)]
    for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
        load, index = heapq.heappop(lightest)
        contents[index].append(position)
        if len(contents[index]) < capacity:
            heapq.heappush(lightest, (load + costs[position], index))
    return [sorted(positions) for positions in contents]


@dataclass(frozen=True)
class Split:
    """One rank's view of the layout.

    Attributes:
        rank: This rank's number.
        ranks: How many there are.
        micro_batch_size: The most examples in a micro-batch.
        micro_batch_cost: The most cost in a micro-batch, for feeds that can `cut` by it.
        pieces: A number of pieces that does not depend on `ranks`. The default is one piece per rank.
    """

    rank: int = 0
    ranks: int = 1
    micro_batch_size: int | None = None
    micro_batch_cost: int | None = None
    pieces: int | None = None

    def own_pieces(self, costs: Sequence[int]) -> dict[int, list[int]]:
        """The positions in each of this rank's pieces, by the piece's number. It has one at least, perhaps empty."""
        count = self.pieces or self.ranks
        even_share = math.ceil(len(costs) / count)
        if self.pieces:
            capacity = even_share
        elif self.micro_batch_size:  # a piece may grow as long as it needs no further micro-batch
            capacity = math.ceil(even_share / self.micro_batch_size) * self.micro_batch_size
        else:
            capacity = len(costs)
        dealt = balance(costs, count, capacity)
        return {number: dealt[number] for number in range(self.rank, count, self.ranks)} or {self.rank: []}


class MicroBatch(NamedTuple):
    """The examples that one device holds at once.

    Attributes:
        task: The task's name.
        data: The collated examples.
        scale: Multiplies the loss that is *summed* over `data`. Inside a `Step` it is 1, or 0 for a dummy. Where
            `MixedLoader` yields single micro-batches, it also turns the sums into the global batch's mean.
        ids: The examples' numbers. It is empty for a dummy, which a rank without examples runs to stay in step.
        step: The optimizer step, from 0.
        part: The number of this micro-batch within the step.
        last: Whether it is this rank's last micro-batch of the step.
        wait_s: The time that the consumer spent waiting for it.
    """

    task: str
    data: Any
    scale: float
    ids: list[int]
    step: int
    part: int
    last: bool
    wait_s: float = 0.0


class Step:
    """This rank's share of one global batch. It iterates over its micro-batches.

    Attributes:
        task: The task that was drawn.
        tasks: All tasks that train in this step, starting with that one.
        step: The optimizer step, from 0.
        size: The number of rows in the global batch.
        pieces: The micro-batches of each of this rank's pieces.
        weights: What each task's summed loss is divided by. None says to add up the ranks' own parts.
        wait_s: The time that training waited for it.
    """

    last = True  # for callbacks that ask whether a batch ends its optimizer step

    def __init__(self, step: int, size: int, pieces: list[list[MicroBatch]], weights: Mapping[str, Any]) -> None:
        self.step, self.size, self.pieces, self.weights = step, size, pieces, weights
        self.tasks = list(weights)
        self.task = self.tasks[0]
        self.wait_s = 0.0

    def __iter__(self) -> Iterator[MicroBatch]:
        return (micro_batch for piece in self.pieces for micro_batch in piece)

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def to(self, device: Any, **_: Any) -> "Step":
        for micro_batch in self:
            micro_batch.data.to(device)
        return self


Prepare = Callable[[Step], None]


def load_steps(
    feeds: Mapping[str, Feed],
    draws: Iterable[tuple[int, Draw]],
    split: Split,
    at_least: int = 1,
    prepare: Prepare | None = None,
    **options: Any,
) -> Iterator[Step]:
    """Load this rank's share of each (step number, draw).

    Args:
        feeds: By task.
        draws: Their `task` is a key of `feeds`.
        split: This rank's place in the layout.
        at_least: A piece with fewer micro-batches is filled up with dummies.
        prepare: Is given each step, in the worker that has loaded it.
        options: For `map_in_workers`, such as `num_workers`.
    """
    jobs = ((number, draw.task, feeds[draw.task].read(draw)) for number, draw in draws)
    return map_in_workers(partial(_load_step, feeds, split, at_least, prepare), jobs, **options)


def _load_step(
    feeds: Mapping[str, Feed], split: Split, at_least: int, prepare: Prepare | None, job: tuple[int, str, Any]
) -> Step:
    number, task, draw = job
    batch, pieces = feeds[task].load(draw), []
    size = None if split.pieces else split.micro_batch_size  # a fixed piece is cut in the same way on any layout
    for piece, positions in split.own_pieces(batch.costs).items():
        parts = _cut(batch, positions, size, split.micro_batch_cost) if positions else []
        while len(parts) < at_least:
            parts.append(([], _dummy(batch, split.micro_batch_cost)))
        stride = split.pieces or split.ranks  # with fixed pieces, `part` is then the same on any layout
        pieces.append(
            [
                MicroBatch(task, data, 1.0 if ids else 0.0, ids, number, part=index * stride + piece, last=False)
                for index, (ids, data) in enumerate(parts)
            ]
        )
    pieces[-1][-1] = pieces[-1][-1]._replace(last=True)
    weights = batch.weight if isinstance(batch.weight, Mapping) else {task: batch.weight}
    step = Step(number, len(batch.ids), pieces, weights)
    if prepare:
        prepare(step)
    return step


def _cut(
    batch: GlobalBatch, positions: Sequence[int], size: int | None, cost: int | None
) -> list[tuple[list[int], Any]]:
    """The (ids, data) of each micro-batch."""
    if batch.cut:
        return batch.cut(positions, size, cost)
    size = size or len(positions)
    parts = [positions[start : start + size] for start in range(0, len(positions), size)]
    return [([batch.ids[position] for position in part], batch.collate(part)) for part in parts]


def _dummy(batch: GlobalBatch, cost: int | None) -> Any:
    """The data of the cheapest example, or of its first part."""
    cheapest = min(range(len(batch.ids)), key=batch.costs.__getitem__)
    return _cut(batch, [cheapest], 1, cost)[0][1]


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, argument: Any) -> Any:
        try:
            return self.function(argument)
        except LockstepError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(number: int) -> None:
    """Its garbage collections would take half its time to walk the objects that it has inherited, and copy them."""
    gc.freeze()


def map_in_workers(
    function: Callable[[Any], T], arguments: Iterable[Any], at_once: int = 1, **options: Any
) -> Iterator[T]:
    """Yield `function(argument)` for each argument, in order.

    `arguments` is read in this process and `function` runs in the workers, which get `at_once` arguments in one
    message. `options` go to the `DataLoader`.
    """
    if options.get("num_workers") and sys.platform == "linux":
        options.setdefault("multiprocessing_context", "fork")  # also inside a rank that was spawned
    options.setdefault("worker_init_fn", _start_worker)
    loader = DataLoader(
        _Calls(function),
        batch_size=at_once,
        sampler=arguments,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # or the loader would draw from the global generator
        **options,
    )
    for result in chain.from_iterable(loader):
        if isinstance(result, LockstepError):
            raise result
        yield result
