"""From rows to results. For each input, the tasks that read the same tokens share one pass of the encoder."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from lockstep.data.budget import fitting
from lockstep.errors import InputError
from lockstep.model.inference import AnyNetwork, infer_together
from lockstep.readers.rows import Row
from lockstep.schema import checked_count
from lockstep.settings import MICRO_BATCH_TOKENS
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example

Result = dict[str, Any]
Query = dict[str, Row]  # one input, as the unlabelled row of each task that is to answer it

Reading = tuple[str, int]  # a task, and the number of one of its `Task.readings` of an input


class Encoded(NamedTuple):
    """One input, tokenised."""

    query: Query
    examples: dict[Reading, Example]  # none for a task that finds the input empty


def result_keys(task: Task) -> list[str]:
    """What a result of `task` may hold."""
    return [*task.result_keys, "scores", "truncated", "empty"]


def check_top_k(top_k: int | None, tasks: Iterable[Task]) -> None:
    """Refuse a `top_k` that would do nothing for any of `tasks`."""
    ranks_labels = {task.name: _ranks_labels(task) for task in tasks}
    if checked_count("top_k", top_k) and ranks_labels and not any(ranks_labels.values()):
        raise InputError(
            f"top_k needs a probability per label, as classification has. There is none for {', '.join(ranks_labels)}."
        )


def _ranks_labels(task: Task) -> bool:
    return type(task).probabilities is not Task.probabilities


def check_min_score(min_score: float | None, tasks: Iterable[Task]) -> None:
    """Refuse a `min_score` that is no probability, or that would do nothing for any of `tasks`."""
    if min_score is None:
        return
    if isinstance(min_score, bool) or not (isinstance(min_score, Real) and 0 <= float(min_score) <= 1):
        raise InputError(f"min_score is {min_score!r:.60}; it should be a number from 0 to 1.")
    takes_it = {task.name: _takes_min_score(task) for task in tasks}
    if takes_it and not any(takes_it.values()):
        raise InputError(
            f"min_score is for entities and multi-label answers, and there are none for {', '.join(takes_it)}. "
            "A classification task has options.abstain."
        )


def _takes_min_score(task: Task) -> bool:
    return type(task).without_low_scores is not Task.without_low_scores


def without_low_scores(
    tasks: Mapping[str, Task], results: dict[str, Result], min_score: float | None
) -> dict[str, Result]:
    """One input's `results`, by task, without the parts that score under `min_score`."""
    if min_score is None:
        return results
    return results | {
        name: tasks[name].without_low_scores(result, min_score)
        for name, result in results.items()
        if _takes_min_score(tasks[name]) and "empty" not in result
    }


def encode(tasks: Mapping[str, Task], queries: Sequence[Query]) -> list[Encoded]:
    """Tokenise each query for each of its tasks."""
    encoded = [Encoded(query, {}) for query in queries]
    rows: dict[Reading, list[tuple[Encoded, Row]]] = defaultdict(list)
    for each in encoded:
        for name, row in each.query.items():
            if tasks[name].is_empty(row.values[:-1]):
                continue
            for number, read in enumerate(tasks[name].readings(row)):
                rows[name, number].append((each, read))
    for (name, number), pairs in sorted(rows.items()):
        examples = tasks[name].encode([row for _, row in pairs])
        for (each, row), example in zip(pairs, examples, strict=True):
            example.file, example.line = row.file, row.line
            each.examples[name, number] = example
    return encoded


def answer(
    network: AnyNetwork,
    inputs: Sequence[Encoded],
    top_k: int | None = None,
    batch_size: int | None = None,
    max_tokens: int | None = MICRO_BATCH_TOKENS,
    precision: str = "32-true",
    before_pass: Callable[[], None] = lambda: None,
) -> list[dict[str, Result]]:
    """For each input, each of its tasks' results.

    Args:
        network: In evaluation mode, on its device.
        inputs: What `encode` gave.
        top_k: How many of the likeliest labels to list under `scores`.
        batch_size: The most inputs in one pass.
        max_tokens: The most tokens in one pass.
        precision: As for `infer_together`.
        before_pass: As for `infer_together`.
    """
    results: list[dict[Reading, Result]] = [{} for _ in inputs]
    for readings, numbers in _by_shared_tokens(inputs).items():
        firsts = [(number, inputs[number].examples[readings[0]]) for number in numbers]
        firsts.sort(key=lambda pair: len(pair[1].ids))  # inputs of similar length need less padding
        for part, first in fitting(firsts, max_tokens, batch_size):
            others = (Batch([inputs[number].examples[reading] for number in part]) for reading in readings[1:])
            batches = [(name, batch) for (name, _), batch in zip(readings, [first, *others], strict=True)]
            all_logits = infer_together(network, batches, precision, max_tokens, before_pass)
            for reading, (name, batch), logits in zip(readings, batches, all_logits, strict=True):
                for number, result in zip(part, _decode(network.tasks[name], logits, batch, top_k), strict=True):
                    results[number][reading] = result
    return [_by_task(network.tasks, each, found, top_k) for each, found in zip(inputs, results, strict=True)]


def _by_shared_tokens(inputs: Sequence[Encoded]) -> dict[tuple[Reading, ...], list[int]]:
    """Each set of readings that have the same tokens for some inputs, and the numbers of those inputs."""
    groups = defaultdict(list)
    for number, each in enumerate(inputs):
        by_tokens = defaultdict(list)
        for reading, example in each.examples.items():
            tokens = (np.asarray(part, np.int64).tobytes() for part in (example.lengths, example.ids, example.types))
            by_tokens[tuple(tokens)].append(reading)
        for readings in by_tokens.values():
            groups[tuple(readings)].append(number)
    return groups


def _decode(task: Task, logits: Any, batch: Batch, top_k: int | None) -> list[Result]:
    results = [
        {**result, "truncated": True} if example.truncated else dict(result)
        for result, example in zip(task.decode(logits, batch), batch.examples, strict=True)
    ]
    if top_k and (probabilities := task.probabilities(logits)) is not None:
        scores, labels = (part[:, :top_k].tolist() for part in probabilities.sort(descending=True, stable=True))
        for result, row_labels, row_scores in zip(results, labels, scores, strict=True):
            result["scores"] = {task.labels[label]: score for label, score in zip(row_labels, row_scores, strict=True)}
    return results


def _by_task(
    tasks: Mapping[str, Task], encoded: Encoded, results: dict[Reading, Result], top_k: int | None
) -> dict[str, Result]:
    decoded = defaultdict(list)
    for name, number in encoded.examples:
        decoded[name].append(results[name, number])
    return {
        name: tasks[name].result(row, decoded[name]) if name in decoded else _empty_result(tasks[name], top_k)
        for name, row in encoded.query.items()
    }


def _empty_result(task: Task, top_k: int | None) -> Result:
    if top_k and _ranks_labels(task):
        return task.empty_result() | {"scores": {}}
    return task.empty_result()


@contextmanager
def progress_bar(total: int, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each number of inputs that are done, out of `total`.

    The bar is drawn on the error stream, and only where that is a terminal.
    """
    if not (wanted and sys.stderr.isatty()):
        yield lambda _: None
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # A thread that refreshes the bar would hold the terminal's lock, which does not survive a worker's fork.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as bar:
        row = bar.add_task("", total=total)
        yield lambda done: bar.update(row, advance=done, refresh=True)
