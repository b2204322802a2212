"""Cut examples into micro-batches that fit a device. The cut never changes a result beyond rounding."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from lockstep.tasks.batch import Batch, Example

T = TypeVar("T")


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
