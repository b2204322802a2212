"""Load an exported folder as its users will, and compare what it gives with the network."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from lockstep.addons.export.recipe import recipe_for
from lockstep.errors import InputError
from lockstep.model.network import Network
from lockstep.model.outputs import output_scale
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.terminal import silenced_libraries

TEXTS = ("a", "The Red cat", "Is it 2 in 北京?")  # of different lengths, so that the batch is padded
TOLERANCE = 1e-3  # in the network's own units. Rounding stays far below it, and a wrong model far above.

Inputs = list[tuple[str, ...]]  # each is a text or a pair


@torch.no_grad()
def try_export(network: Network, name: str, folder: Path) -> None:
    """Refuse the export of the task `name` in `folder`, unless each library that it is for gives the same answers."""
    task = network.tasks[name]
    inputs = _inputs(task)
    batch = Batch([Example.of([_window(task, texts)]) for texts in inputs])
    factor, offset = (value / recipe_for(task).temperature for value in output_scale(task))
    if task.head in ("masked_lm", "vector"):
        factor, offset = torch.ones(1), torch.zeros(1)
    logits = network(name, batch) * factor + offset
    # `transformers` does not pool vectors, so there the hidden states are compared.
    plain = network.encoder(batch, np.arange(len(batch.ids))) if task.head == "vector" else logits
    trials = {"transformers": (_from_transformers, plain)}
    if recipe_for(task).library == "sentence-transformers" and find_spec("sentence_transformers"):
        trials["sentence-transformers"] = (_from_sentence_transformers, logits)
    for library, (run, wanted) in trials.items():
        try:
            with silenced_libraries():
                found = run(network, task, folder, inputs)
        except Exception as error:  # each family and each library has its own
            reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
            raise _refusal(name, f"{library} cannot run it ({reason})") from None
        allowed = TOLERANCE * (factor + wanted.abs() / 10)
        if found.shape != wanted.shape or not ((found - wanted).abs() <= allowed).all():
            raise _refusal(name, f"{library} would give other answers than Lockstep for this {network.encoder.family}")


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


def _from_transformers(network: Network, task: Task, folder: Path, inputs: Inputs) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    model = network.head(task.name).auto_class.from_pretrained(folder, trust_remote_code=False, use_kernels=False)
    columns = map(list, zip(*inputs, strict=True))
    tokens = tokenizer(*columns, padding=True, return_attention_mask=True, return_tensors="pt")
    output, real = model(**tokens), tokens["attention_mask"].bool()
    if task.head == "vector":
        return output.last_hidden_state[real]
    if task.head == "span":
        return torch.stack([output.start_logits, output.end_logits], -1)[real]
    return output.logits if task.head == "sequence" else output.logits[real]


def _from_sentence_transformers(network: Network, task: Task, folder: Path, inputs: Inputs) -> Tensor:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    library_class = SentenceTransformer if task.head == "vector" else CrossEncoder
    model: Any = library_class(str(folder), device="cpu", local_files_only=True, trust_remote_code=False)
    if task.head == "vector":
        found = model.encode([texts[0] for texts in inputs], prompt="", show_progress_bar=False)
    else:
        found = model.predict(inputs, show_progress_bar=False)
    return torch.as_tensor(found).reshape(len(inputs), -1)
