"""Prediction from Python: what `lockstep.load` returns."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import torch

from lockstep.addons.predict.answering import Query, answer, check_options, checked_count, encode, progress_bar
from lockstep.addons.predict.inputs import Input, check_keep, chosen_tasks, kept_cells, listed, queries_of
from lockstep.addons.predict.results import result_keys
from lockstep.addons.saved_runs.opening import open_network
from lockstep.distributed.allocator import explaining_out_of_memory
from lockstep.errors import InputError, OutOfMemory
from lockstep.model.inference import AnyNetwork, Result
from lockstep.model.network import Network
from lockstep.tasks.base import Task

BATCHES_AT_ONCE = 16  # how many batches are tokenised and sorted by length together


def load(path: str | PathLike[str], device: str = "cpu", trust_code: bool = False) -> "Predictor":
    """Open a trained model for prediction.

    Args:
        path: A run's folder, a `model/` folder, or an ONNX export.
        device: Where it runs, such as "cpu" or "cuda". An ONNX export runs on the CPU.
        trust_code: Let the model import its kinds and heads from modules inside its own folder.
    """
    return Predictor(path, device, trust_code)


class Predictor:
    """A trained model. Several threads may use it at once. Its arguments are those of `load`."""

    def __init__(self, path: str | PathLike[str], device: str = "cpu", trust_code: bool = False) -> None:
        self.network = open_network(path, trust_code)
        if isinstance(self.network, Network):
            if torch.device(device).type == "cuda" and not torch.cuda.is_available():
                raise InputError(f"device: torch {torch.__version__} can use no GPU here. Leave it out to use the CPU.")
            with explaining_out_of_memory():
                self.network.to(device).encoder.pack()
        elif torch.device(device).type != "cpu":
            raise InputError(f"device: an ONNX export runs on the CPU. For {device}, load the run that it came from.")

    @property
    def tasks(self) -> dict[str, list[str]]:
        """Each task's labels."""
        return {name: list(task.labels) for name, task in self.network.tasks.items()}

    def predict(
        self,
        task: str,
        inputs: Iterable[Input],
        batch_size: int = 32,
        *,
        top_k: int | None = None,
        min_score: float | None = None,
        keep: Sequence[str] = (),
        role: str | None = None,
        progress: bool = False,
    ) -> list[Result]:
        """One result per input, with its `prediction` and, where the kind has one, its `score`.

        Classification adds `confidence` and, under `options.abstain`, `abstained`.
        Tagging adds `entities`, and an input that was cut at `max_length` adds `"truncated": True`.
        An empty or missing text adds `"empty": True`, and its `prediction` is None.

        Args:
            task: The task's name.
            inputs: Each is a text, a pair of texts, a (question, context) pair, for tagging a list of words, or for
                ranking a query and its candidates. A DataFrame, a `datasets.Dataset` or a list of dicts is read by the
                task's `text` columns.
            batch_size: The most inputs in one pass of the encoder.
            top_k: Adds `scores`: that many of the likeliest labels, with their probabilities.
            min_score: Leaves out the entities, and the labels of a multi-label answer, that score less.
            keep: Columns of a table to copy into each result.
            role: Whether an embedding task takes the inputs as "query", which is the default, or as "passage".
            progress: Whether to show the progress on the error stream.
        """
        inputs, keep = listed(inputs), [keep] if isinstance(keep, str) else keep
        tasks = chosen_tasks(self.network.tasks, [task], role)
        check_keep(keep, result_keys(tasks[task]))
        kept = kept_cells(inputs, keep)
        results = _results(self.network, tasks, queries_of(tasks, inputs, True), batch_size, top_k, min_score, progress)
        return [cells | result[task] for cells, result in zip(kept, results, strict=True)]

    def predict_all(
        self,
        inputs: Iterable[Input],
        tasks: Sequence[str] | None = None,
        batch_size: int = 32,
        *,
        top_k: int | None = None,
        min_score: float | None = None,
        keep: Sequence[str] = (),
        role: str | None = None,
        progress: bool = False,
    ) -> list[dict[str, Any]]:
        """For each input, `{task: result}`, with the results of `predict`. Tasks share their passes of the encoder.

        `tasks` names the tasks that must answer every input. By default, each input goes to all that fit its form
        or its columns. The other arguments are those of `predict`.
        """
        inputs, keep = listed(inputs), [keep] if isinstance(keep, str) else keep
        kept, chosen = kept_cells(inputs, keep), chosen_tasks(self.network.tasks, tasks, role)
        check_keep(keep, chosen)
        queries = queries_of(chosen, inputs, every_task=tasks is not None)
        results = _results(self.network, chosen, queries, batch_size, top_k, min_score, progress)
        return [cells | result for cells, result in zip(kept, results, strict=True)]


def _results(
    network: AnyNetwork,
    tasks: Mapping[str, Task],
    queries: list[Query],
    batch_size: int,
    top_k: int | None,
    min_score: float | None,
    progress: bool,
) -> list[dict[str, Result]]:
    check_options(tasks.values(), top_k, min_score)
    results, size = [], checked_count("batch_size", batch_size) * BATCHES_AT_ONCE
    with progress_bar(len(queries), progress) as advance:
        for start in range(0, len(queries), size):
            part = encode(tasks, queries[start : start + size])
            try:
                results += answer(network, part, top_k, min_score, batch_size)
            except OutOfMemory as error:  # it names a key of the commands
                remedy = f"batch_size is {batch_size}: lower it to {error.inputs // 2}."
                if error.inputs < 2:
                    remedy = "It had one input, so see whether another program uses it."
                raise OutOfMemory(f"The GPU ran out of memory. {remedy}") from None
            advance(len(part))
    return results
