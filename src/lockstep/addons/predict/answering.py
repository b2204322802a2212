"""From documents to results. For each input, the tasks that read the same tokens share one pass of the encoder."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from lockstep.addons.predict.results import DropsLowScores, HasProbabilities, result_for_empty_input, results_of
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.model.inference import AnyNetwork, Result, infer
from lockstep.settings import MICRO_BATCH_TOKENS
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import Batch, Example, fitting

LINE_EVERY_S = 10

Query = dict[str, Doc]  # one input, as the document of each task that is to answer it
Encoded = dict[str, Example | None]  # the same, tokenised. None is for a task that finds the input empty.


def check_options(tasks: Collection[Task], top_k: int | None, min_score: float | None) -> None:
    """Refuse a `top_k` or a `min_score` that is out of range, or that would do nothing for any of `tasks`."""
    names = ", ".join(task.name for task in tasks)
    if checked_count("top_k", top_k) and not any(isinstance(task, HasProbabilities) for task in tasks):
        raise InputError(f"top_k needs a probability per label, as classification has. There is none for {names}.")
    if min_score is None:
        return
    if isinstance(min_score, bool) or not (isinstance(min_score, Real) and 0 <= float(min_score) <= 1):
        raise InputError(f"min_score is {min_score!r:.60}; it should be a number from 0 to 1.")
    if not any(isinstance(task, DropsLowScores) for task in tasks):
        raise InputError(
            f"min_score is for entities and multi-label answers, and there are none for {names}. "
            "A classification task has options.abstain."
        )


def encode(tasks: Mapping[str, Task], queries: Sequence[Query]) -> list[Encoded]:
    """Tokenise each query for each of its tasks."""
    encoded: list[Encoded] = [dict.fromkeys(query) for query in queries]
    for name, task in tasks.items():
        reader = task.reader(task.spec).for_prediction()
        numbers = [at for at, query in enumerate(queries) if name in query and not reader.is_empty(query[name])]
        examples = examples_of(task, [queries[number][name] for number in numbers]) if numbers else []
        for number, example in zip(numbers, examples, strict=True):
            encoded[number][name] = example
    return encoded


def answer(
    network: AnyNetwork,
    inputs: Sequence[Encoded],
    top_k: int | None = None,
    min_score: float | None = None,
    batch_size: int | None = None,
    max_tokens: int | None = MICRO_BATCH_TOKENS,
    precision: str = "32-true",
    before_pass: Callable[[], None] = lambda: None,
    with_vectors: bool = False,
) -> list[dict[str, Result]]:
    """For each of the `inputs` that `encode` gave, each of its tasks' results.

    A pass has at most `batch_size` inputs. `with_vectors` adds the `vector` that the head has read to each result.
    The other arguments are those of `results_of` and `run_heads`.
    """
    results: dict[tuple[int, str], Result] = {}
    for names, group in _by_shared_tokens(inputs).items():
        firsts = [(number, examples[0]) for number, examples in group.items()]
        firsts.sort(key=lambda pair: len(pair[1].ids))  # inputs of similar length need less padding
        for numbers, first in fitting(firsts, max_tokens, batch_size):
            others = (Batch([group[number][at] for number in numbers]) for at in range(1, len(names)))
            batches = list(zip(names, [first, *others], strict=True))
            outputs = infer(network, batches, precision, max_tokens, before_pass, with_vectors)
            for (name, batch), output in zip(batches, outputs, strict=True):
                own = results_of(network.tasks[name], output, batch, top_k, min_score)
                if with_vectors and output.vectors is not None:
                    own = [each | {"vector": vector} for each, vector in zip(own, output.vectors.numpy(), strict=True)]
                results.update(zip(((number, name) for number in numbers), own, strict=True))
    return [
        {name: results.get((number, name)) or result_for_empty_input(network.tasks[name], top_k) for name in encoded}
        for number, encoded in enumerate(inputs)
    ]


def _by_shared_tokens(inputs: Sequence[Encoded]) -> dict[tuple[str, ...], dict[int, list[Example]]]:
    """Each set of tasks that read the same tokens of some inputs. It has their examples, by the input's number."""
    groups: dict[tuple[str, ...], dict[int, list[Example]]] = defaultdict(dict)
    for number, encoded in enumerate(inputs):
        by_tokens: dict[tuple[bytes, ...], dict[str, Example]] = defaultdict(dict)
        for name, example in sorted(encoded.items()):
            if example is not None:
                parts = (example.lengths, example.ids, example.types)
                by_tokens[tuple(np.asarray(part, np.int64).tobytes() for part in parts)][name] = example
        for examples in by_tokens.values():
            groups[tuple(examples)][number] = list(examples.values())
    return groups


@contextmanager
def progress_bar(total: int, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each number of inputs that are done, out of `total`.

    The bar is drawn on the error stream. Where that is no terminal, as in a job's log, it gets a line now and then.
    """
    done, last_line = 0, time.monotonic()

    def advance(more: int) -> None:
        nonlocal done, last_line
        done += more
        if wanted and time.monotonic() > last_line + LINE_EVERY_S:
            print(f"{done:,} of {total:,} rows", file=sys.stderr, flush=True)
            last_line = time.monotonic()

    if not (wanted and sys.stderr.isatty()):
        yield advance
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # A thread that refreshes the bar would hold the terminal's lock, which does not survive a worker's fork.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as bar:
        row = bar.add_task("", total=total)
        yield lambda done: bar.update(row, advance=done, refresh=True)


def checked_count(key: str, value: Any) -> Any:
    """`value`, if it is None or a whole number above 0."""
    if value is not None and not (isinstance(value, int) and value > 0):
        raise InputError(f"{key} is {value!r}; it should be a whole number above 0.")
    return value
