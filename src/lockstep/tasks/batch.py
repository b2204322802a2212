"""Tokenised examples, the batch that a rank makes of them, and its cut into parts that fit a device.

The cut never changes a result beyond rounding.
"""

import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from lockstep.doc import Doc, Offsets

TEXT_HEADS = ("sequence", "vector")  # they give a row of logits per text, and the others one per pick
NUMPY_TYPES: dict[torch.dtype | None, type] = {torch.float32: np.float32, torch.int64: np.int64}

T = TypeVar("T")


class Window(NamedTuple):
    """One input of the encoder, special tokens included."""

    ids: Sequence[int]
    types: Sequence[int]
    picks: Sequence[int] = ()  # the positions that a token-level head reads
    cut: bool = False  # whether some of its text is left unread


@dataclass
class Example:
    """One document, tokenised. Its windows lie end to end in `ids`, and `picks` index into that."""

    ids: Any
    types: Any
    lengths: Any
    picks: Any
    target: Any  # numbers, whose meaning is the kind's
    weight: float  # this example's part of the count that divides the summed loss
    truncated: bool = False
    offsets: Any = ()  # for `decode`, if it needs them: the start and end in `doc.text` of each pick, end to end
    # How many windows each of its texts or pairs fills, if any fills several. They are pooled to one row of logits.
    windows_per_text: Sequence[int] = ()

    # Lockstep sets the rest.
    doc: Doc = field(default_factory=Doc)  # what was encoded
    key: int = 0  # a 63-bit seed for this draw of this row, the same on any layout. It keys the dropout masks.
    first_window: int = 0  # above 0 if this is a later part of an example whose windows were parted
    soft_targets: Any = None  # from a feature, for its loss: an array with a row per window or pick
    unmarked_labels: Sequence[str] = ()  # its feed's
    joined_prediction: Doc | None = None  # outside training, for a task that builds on the one that it joins
    # In a step of joined tasks, this example is an input of the encoder, and these are the tasks that read it.
    shared_by: dict[str, "Example"] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        windows: Sequence[Window],
        target: Sequence[float] = (),
        weight: float = 1.0,
        truncated: bool = False,
        offsets: Iterable[Offsets] = (),
    ) -> "Example":
        ids: list[int] = []
        types: list[int] = []
        picks: list[int] = []
        for window in windows:
            picks += [len(ids) + pick for pick in window.picks]
            ids += window.ids
            types += window.types
        lengths = [len(window.ids) for window in windows]
        return cls(ids, types, lengths, picks, target, weight, truncated, list(chain.from_iterable(offsets)))

    @classmethod
    def of_texts(cls, texts: Sequence[Sequence[Window]], target: Sequence[float], weight: float = 1.0) -> "Example":
        """An example with one row of logits for each of `texts`, which are what `ReadsInWindows.windows` gave."""
        windows = [window for text in texts for window in text]
        example = cls.of(windows, target, weight, truncated=any(window.cut for window in windows))
        if len(windows) > len(texts):
            example.windows_per_text = [len(text) for text in texts]
        return example


class Batch:
    """Examples end to end, with no padding.

    Sizes stay on the CPU, so that nothing has to wait for the device to learn a shape. It is no
    dataclass, so that Lightning's precision plugins do not round the targets.

    It comes from a loader's worker as a few arrays and lists. Its `examples` are unpickled only if they are asked for,
    which can take longer than a GPU needs for the step. So the shipped heads and losses do without them.

    Attributes:
        prepared: What a worker has computed ahead, each under a key of the code that needs it.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples, self.size = examples, len(examples)
        self.device = torch.device("cpu")
        self.ids = self._joined("ids", np.int64)
        self.types = self._joined("types", np.int64)
        self.lengths = self._joined("lengths", np.int64)  # of each window
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.tokens_per_example = [len(example.ids) for example in examples]
        self.windows_per_example = [len(example.lengths) for example in examples]
        self.picks_per_example = [len(example.picks) for example in examples]
        offsets = np.cumsum([0, *self.tokens_per_example[:-1]])
        self.picks = self._joined("picks", np.int64) + np.repeat(offsets, self.picks_per_example)
        self.weight = float(sum(example.weight for example in examples))
        self.weights = np.array([example.weight for example in examples], np.float64)
        self.row_weights = np.array([example.doc.meta.weight for example in examples])
        self.keys = np.array([example.key for example in examples], np.uint64)
        self.first_windows = np.array([example.first_window for example in examples])
        self.texts_per_example = [len(example.windows_per_text or example.lengths) for example in examples]
        self.windows_per_text: list[int] = []  # it stays empty if each text has one
        if any(example.windows_per_text for example in examples):
            self.windows_per_text = [n for each in examples for n in each.windows_per_text or [1] * len(each.lengths)]
        self.joined_tasks = {name for example in examples for name in example.shared_by}
        self.prepared: dict[Hashable, Any] = {}

    def _joined(self, name: str, dtype: type) -> np.ndarray:
        return np.concatenate([np.asarray(getattr(example, name), dtype=dtype) for example in self.examples])

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()
        if "examples" in state:
            state["_pickled"] = pickle.dumps(state.pop("examples"))
        return state

    def __copy__(self) -> "Batch":
        """A copy may be given other targets, so it goes without what was prepared from these."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), prepared={})
        return other

    @cached_property
    def examples(self) -> Sequence[Example]:
        return pickle.loads(vars(self).pop("_pickled"))

    @property
    def picks_per_window(self) -> list[int]:
        return np.diff(np.searchsorted(self.picks, np.append(self.starts, len(self.ids)))).tolist()

    def rows_per_example(self, head: str) -> list[int]:
        """How many rows of logits each example has, under this type of `head`."""
        return self.texts_per_example if head in TEXT_HEADS else self.picks_per_example

    def trains(self, task: str) -> bool:
        """Whether `task` learns from any of the examples. It does from all, unless the step is of joined tasks."""
        return task in self.joined_tasks or not self.joined_tasks

    def own(self, task: str) -> tuple["Batch", np.ndarray | None]:
        """The examples that `task` learns from, and the places of their tokens in `ids`, or None if they are these.

        A joined task with no example gets a dummy, since under DeepSpeed all ranks must run the same layers.
        """
        if not self.joined_tasks:
            return self, None
        if ("own", task) not in self.prepared:
            own = {at: each.shared_by[task] for at, each in enumerate(self.examples) if task in each.shared_by}
            own = own or {0: replace(self.examples[0], picks=[0])}
            places = np.flatnonzero(np.repeat([at in own for at in range(self.size)], self.tokens_per_example))
            self.prepared["own", task] = Batch(list(own.values())), places
        batch, places = self.prepared["own", task]
        return batch.to(self.device), places

    def loss_inputs(self, task: Any) -> Any:
        """What the kind's own `loss_inputs(batch)` returns. In training, a worker has computed it."""
        key = ("loss inputs", task.name, *task.labels)  # an earlier model's task may have the same name
        if key not in self.prepared:
            self.prepared[key] = task.loss_inputs(self)
        return self.prepared[key]

    def decoded(self, task: Any, logits: torch.Tensor) -> list[Doc]:
        """What the kind's `decode` gives. In scoring it runs once, for both the metrics and the table of rows."""
        return task.decode(logits, self)

    def prepare_for(self, task: Any) -> None:
        """Compute now, in a loader's worker, all that the loss of `task` needs of the examples."""
        own, _ = self.own(task.name)
        if self.trains(task.name):
            _ = own.target, own.targets_per_example
            if hasattr(task, "loss_inputs") and task.loss_over != "batch":
                own.loss_inputs(task)

    def same_tokens(self, other: "Batch") -> bool:
        """Whether the encoder's input is the same for `other`."""
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in ("lengths", "ids", "types"))

    def to(self, device: torch.device, **_: Any) -> "Batch":
        self.device = device
        return self

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Copy values to the batch's device without waiting for it."""
        if isinstance(values, np.ndarray) and dtype in NUMPY_TYPES:  # NumPy is quicker to convert a few numbers
            values = values.astype(NUMPY_TYPES[dtype], copy=False)
        tensor = torch.as_tensor(values, dtype=dtype)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def weighted_sum(self, losses: torch.Tensor, per_example: Sequence[int] | int = 1) -> torch.Tensor:
        """The sum of `losses`, each multiplied by the weight of its example's row.

        Args:
            losses: One loss per example, window or pick, in the batch's order.
            per_example: How many of them belong to each example.
        """
        if (self.row_weights == 1).all():
            return losses.sum()
        return (losses * self.tensor(np.repeat(self.row_weights, per_example), losses.dtype)).sum()

    @cached_property
    def target(self) -> np.ndarray:
        """All the examples' targets, end to end."""
        return self._joined("target", np.float64)

    @cached_property
    def targets_per_example(self) -> list[int]:
        return [len(example.target) for example in self.examples]


def _runs(sizes: Sequence[int], max_total: int | None, max_count: int | None = None) -> Iterator[tuple[int, int]]:
    """Cut `sizes` into consecutive (start, stop) runs within both limits. An item over `max_total` stands alone."""
    edges, total = [0], 0
    for index, size in enumerate(sizes):
        full = index - edges[-1] == max_count or (max_total is not None and total + size > max_total)
        if full and index > edges[-1]:
            edges.append(index)
            total = 0
        total += size
    return pairwise([*edges, len(sizes)])


def part_windows(example: Example, max_tokens: int | None, targets_per: str = "example") -> list[Example]:
    """Cut an example between its windows into parts of at most `max_tokens`. The first part keeps its weight.

    The targets are cut too if `targets_per` is "pick" or "window".
    """
    if max_tokens is None or len(example.ids) <= max_tokens:
        return [example]
    ids, types, picks, target = map(np.asarray, (example.ids, example.types, example.picks, example.target))
    offsets = np.cumsum([0, *example.lengths])
    parts = []
    for start, stop in _runs(example.lengths, max_tokens):
        tokens = slice(offsets[start], offsets[stop])
        inside = (tokens.start <= picks) & (picks < tokens.stop)
        own_target = target
        if targets_per != "example" and target.size:
            rows, own = (len(picks), inside) if targets_per == "pick" else (len(example.lengths), slice(start, stop))
            own_target = target.reshape(rows, -1)[own].ravel()
        soft_targets = example.soft_targets
        if soft_targets is not None:
            soft_targets = soft_targets[inside] if len(picks) else soft_targets[start:stop]
        parts.append(
            replace(
                example,
                ids=ids[tokens],
                types=types[tokens],
                lengths=example.lengths[start:stop],
                windows_per_text=(),  # only the whole example's logits can be pooled
                picks=picks[inside] - tokens.start,
                offsets=(),  # only `decode` needs them, and it gets whole examples
                target=own_target,
                soft_targets=soft_targets,
                weight=0.0 if start else example.weight,
                first_window=example.first_window + start,
            )
        )
    return parts


def fitting(
    examples: Sequence[tuple[T, Example]], max_tokens: int | None, max_examples: int | None = None
) -> list[tuple[list[T], Batch]]:
    """Group (name, example) pairs into batches within both limits, keeping their order."""
    runs = _runs([len(example.ids) for _, example in examples], max_tokens, max_examples)
    groups = [examples[start:stop] for start, stop in runs if stop > start]
    return [([name for name, _ in group], Batch([example for _, example in group])) for group in groups]


def forward_passes(batch: Batch, max_tokens: int | None) -> list[Batch]:
    """`batch` as inputs of at most `max_tokens`. Their logits, joined, are the batch's."""
    if max_tokens is None or len(batch.ids) <= max_tokens:
        return [batch]
    parts = [(None, part) for example in batch.examples for part in _part_input(example, max_tokens)]
    return [each for _, each in fitting(parts, max_tokens)]


def _part_input(example: Example, max_tokens: int) -> list[Example]:
    """As `part_windows`. The examples of joined tasks that share this input are parted with it."""
    parts = part_windows(example, max_tokens)
    shared = {name: part_windows(own, max_tokens) for name, own in example.shared_by.items()}
    return [replace(part, shared_by={name: own[at] for name, own in shared.items()}) for at, part in enumerate(parts)]


class Segments:
    """Consecutive runs of the rows of a tensor [rows, columns], such as each window's tokens. None may be empty.

    A method launches as many operators for any number of runs, pads nothing, and does not wait for `batch`'s device.
    A run's result has the same bits whatever the other runs hold.
    """

    def __init__(self, sizes: Sequence[int] | np.ndarray, batch: Batch) -> None:
        self.sizes, self.batch = np.asarray(sizes, np.int64), batch
        self.starts = np.cumsum(self.sizes) - self.sizes

    @cached_property
    def _owners(self) -> torch.Tensor:
        return self.batch.tensor(np.repeat(np.arange(len(self.sizes)), self.sizes))

    @cached_property
    def _rows_and_starts(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.arange(int(self.sizes.sum()), device=self.batch.device), self.batch.tensor(self.starts)

    def _bags(self, values: torch.Tensor, mode: str) -> torch.Tensor:
        """Unlike `index_add` on a GPU, it always adds a run's rows in their order."""
        rows, starts = self._rows_and_starts
        return torch.nn.functional.embedding_bag(rows, values, starts, mode=mode)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """[runs, columns], as are `mean` and `max`."""
        return self._bags(values, "sum")

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self._bags(values, "mean")

    def max(self, values: torch.Tensor) -> torch.Tensor:
        lowest = values.new_full((len(self.sizes), values.shape[1]), -np.inf)
        return lowest.scatter_reduce(0, self._owners[:, None].expand_as(values), values, "amax")

    def spread(self, by_run: torch.Tensor) -> torch.Tensor:
        """Each run's row of `by_run`, once for each of the run's rows."""
        return by_run.index_select(0, self._owners)

    def log_softmax(self, values: torch.Tensor) -> torch.Tensor:
        """Over each run's rows, for each column."""
        values = values - self.spread(self.max(values.detach()))
        return values - self.spread(self.sum(values.exp()).log())
