"""Load an exported folder as its users will, and compare what it gives with the network."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from lockstep.addons.export.decoding import TEXTS, decoded, silenced_libraries, trial_batch
from lockstep.addons.export.recipe import recipe_for
from lockstep.errors import InputError
from lockstep.model.heads import output_scale
from lockstep.model.inference import infer
from lockstep.model.network import Network
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.long_inputs import pooled

TOLERANCE = 1e-3  # in the network's own units. Rounding stays far below it, and a wrong model far above.

Inputs = list[tuple[str, ...]]  # each is a text or a pair


@torch.no_grad()
def try_export(network: Network, name: str, folder: Path, auto_class: Any) -> None:
    """Refuse the export of the task `name` in `folder`, unless each library that it is for gives the same answers."""
    task, family = network.tasks[name], network.encoder.family
    inputs = _inputs(task)
    batch = Batch([Example.of([_window(task, texts)]) for texts in inputs])
    factor, offset = _scale(task)
    logits = network(name, batch) * factor + offset

    def compare(library: str, found: Tensor, wanted: Tensor) -> None:
        allowed = TOLERANCE * (factor + wanted.abs() / 10)
        if found.shape != wanted.shape or not ((found - wanted).abs() <= allowed).all():
            raise _refusal(name, f"{library} would give other answers than Lockstep for this {family}")

    with _running(name, "transformers"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = auto_class.from_pretrained(folder, trust_remote_code=False, use_kernels=False)
        columns = map(list, zip(*inputs, strict=True))
        tokens = tokenizer(*columns, padding=True, return_attention_mask=True, return_tensors="pt")
        found = _outputs(model, task, tokens)
    # `transformers` does not pool vectors, so there the hidden states are compared.
    plain = network.encoder(batch, np.arange(len(batch.ids))) if task.head == "vector" else logits
    compare("transformers", found, plain)
    if recipe_for(task).library == "sentence-transformers" and find_spec("sentence_transformers"):
        with _running(name, "sentence-transformers"):
            found = _from_sentence_transformers(task, folder, inputs)
        compare("sentence-transformers", found, logits)
    _try_results(network, task, model)


class _NoParameters(dict[str, Tensor]):
    """In place of `Task.parameters`, which no `transformers` class holds. Those that only the loss reads may go."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def __missing__(self, key: str) -> Tensor:
        problem = f"the kind {self.task.spec.kind} decodes with its learnt {key}, which transformers cannot hold"
        raise _refusal(self.task.name, problem)


def _try_results(network: Network, task: Task, model: Any) -> None:
    """Decode what `model` gives with no more than the export holds: its labels, and none of the kind's parameters."""
    if (batch := trial_batch(task)) is None:
        return
    (output,) = infer(network, [(task.name, batch)], "32-true", None)
    with _running(task.name, "transformers"):
        by_label = logits = _logits(network, task, model, batch)
        if task.head in ("sequence", "token") and len(task.labels) == task.outputs > 1:
            column_of = {label: column for column, label in model.config.id2label.items()}
            by_label = logits[:, [column_of[label] for label in task.labels]]
    exported = copy.copy(task)
    exported.parameters = _NoParameters(task)
    found = decoded(exported, output._replace(logits=by_label), batch)
    if found != decoded(task, output._replace(logits=logits), batch):
        raise _refusal(task.name, "its logits would be decoded to other results than Lockstep's")


def _logits(network: Network, task: Task, model: Any, batch: Batch) -> Tensor:
    """What `model` gives for the windows of `batch`, one at a time, in the form and units of the network."""
    columns = {"input_ids": batch.ids, "attention_mask": np.ones_like(batch.ids)}
    if network.encoder.uses_types:
        columns["token_type_ids"] = batch.types
    windows = (slice(start, start + length) for start, length in zip(batch.starts, batch.lengths, strict=True))
    inputs = ({key: torch.tensor(column[None, window]) for key, column in columns.items()} for window in windows)
    found, head = torch.cat([_outputs(model, task, tokens) for tokens in inputs]), network.head(task.name)
    if task.head == "vector":
        found = head(found[head.reads(batch)], batch)
    elif task.head != "sequence":
        found = found[batch.picks]
    factor, offset = _scale(task)
    return pooled(task, (found.double() - offset) / factor, batch)


def _scale(task: Task) -> tuple[Tensor, Tensor]:
    """The factor and the offset that the export has folded into its output layer."""
    if task.head in ("masked_lm", "vector"):
        return torch.ones(1), torch.zeros(1)
    (factor, offset), temperature = output_scale(task), recipe_for(task).temperature
    return factor / temperature, offset / temperature


@contextmanager
def _running(name: str, library: str) -> Iterator[None]:
    try:
        with silenced_libraries():
            yield
    except Exception as error:  # each family and each library has its own
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise _refusal(name, f"{library} cannot run it ({reason})") from None


def _refusal(name: str, reason: str) -> InputError:
    return InputError(f"{name} cannot be exported, and nothing was written: {reason}. Use format=onnx.")


def _inputs(task: Task) -> Inputs:
    """Texts or pairs, as the task reads. They need no cutting, and the shortest always stays."""
    space = " " if recipe_for(task).prefix_space else ""
    inputs: Inputs = [(space + text,) for text in TEXTS]
    if task.reader(task.spec).input_count > 1:
        inputs = [(TEXTS[0], *texts) for texts in inputs]
    return inputs[:1] + [texts for texts in inputs[1:] if len(_window(task, texts).ids) <= task.max_length]


def _window(task: Task, texts: tuple[str, ...]) -> Window:
    """The tokens that training would see, with all of them picked."""
    window = task.tokenizer.window(*task.tokenizer.pieces(texts))
    return window._replace(picks=range(len(window.ids)))


def _outputs(model: Any, task: Task, tokens: Mapping[str, Tensor]) -> Tensor:
    """A row for each window under a sequence head, and else one for each token."""
    output, real = model(**tokens), tokens["attention_mask"].bool()
    if task.head == "vector":
        return output.last_hidden_state[real]
    if task.head == "span":
        return torch.stack([output.start_logits, output.end_logits], -1)[real]
    return output.logits if task.head == "sequence" else output.logits[real]


def _from_sentence_transformers(task: Task, folder: Path, inputs: Inputs) -> Tensor:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    library_class = SentenceTransformer if task.head == "vector" else CrossEncoder
    model: Any = library_class(str(folder), device="cpu", local_files_only=True, trust_remote_code=False)
    if task.head == "vector":
        found = model.encode([texts[0] for texts in inputs], prompt="", show_progress_bar=False)
    else:
        found = model.predict(inputs, show_progress_bar=False)
    return torch.as_tensor(found).reshape(len(inputs), -1)
