"""Prediction from Python: what `lockstep.load` returns."""

from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any

from lockstep.data.budget import fitting
from lockstep.defaults import MICRO_BATCH_TOKENS
from lockstep.errors import InputError, suggest
from lockstep.mixing import MicroBatch
from lockstep.model.inference import infer
from lockstep.model.network import Network
from lockstep.model.saving import load_network
from lockstep.readers.rows import Field, Row, Shape

Input = str | Sequence[str]


def load(path: str | PathLike[str], device: str = "cpu", trust_code: bool = False) -> "Predictor":
    """Open a trained model for prediction.

    Args:
        path: A run's folder, or a `model/` folder.
        device: Where it runs, such as "cpu" or "cuda".
        trust_code: Let the model import its kinds and heads from modules inside its own folder.
    """
    return Predictor(path, device, trust_code)


class Predictor:
    """A trained model. Several threads may use it at once."""

    def __init__(self, path: str | PathLike[str], device: str = "cpu", trust_code: bool = False) -> None:
        self.network = load_network(path, trust_code).to(device)
        self.network.encoder.pack()

    @property
    def tasks(self) -> dict[str, list[str]]:
        """Each task's labels."""
        return {name: task.labels for name, task in self.network.tasks.items()}

    def predict(self, task: str, inputs: Iterable[Input], batch_size: int = 32) -> list[dict[str, Any]]:
        """One result per input, with its `prediction` and, where the kind has one, its `score`.

        An input is a text, a pair of texts, a (question, context) pair, or for tagging a list of words.
        """
        if task not in self.network.tasks:
            raise InputError(f"The model has no task {task!r}. {suggest(task, self.network.tasks)}")
        return predict_inputs(self.network, task, [inputs] if isinstance(inputs, str) else list(inputs), batch_size)


def predict_inputs(network: Network, name: str, inputs: list[Input], batch_size: int = 32) -> list[dict[str, Any]]:
    task = network.tasks[name]
    fields = task.input_fields(task.spec)
    rows = [Row((*_values(each, fields, name), None), "input", line) for line, each in enumerate(inputs, 1)]
    batches = (
        MicroBatch(name, data, scale=1.0, ids=ids, step=0, part=0, last=True)
        for start in range(0, len(rows), batch_size)
        for ids, data in fitting(list(enumerate(task.encode(rows[start : start + batch_size]))), MICRO_BATCH_TOKENS)
    )
    return [result for batch, logits in infer(network, batches) for result in task.decode(logits, batch.data)]


def _values(given: Any, fields: list[Field], task: str) -> list[Any]:
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if all(isinstance(part, str) for part in parts):
        if fields[0].shape is Shape.WORDS:
            return [given.split() if isinstance(given, str) else parts]
        if len(parts) == len(fields):
            return parts
    wanted = "a pair of texts" if len(fields) == 2 else "one text"
    raise InputError(f"The task {task!r} takes {wanted} per input, and got {given!r:.80}.")
