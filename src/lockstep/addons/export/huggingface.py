"""One task as its family's own `AutoModelFor…` class, with tokenizer, label names and a model card."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel, Sequence

from lockstep.addons.export.model_card import render_card, write_card
from lockstep.addons.export.recipe import recipe_for
from lockstep.addons.export.sentence_modules import module_files, with_own_settings
from lockstep.addons.export.staging import staged
from lockstep.addons.export.trial import try_export
from lockstep.errors import InputError
from lockstep.files import write_json
from lockstep.model.heads import LEARNT, output_scale, problem_type, reads_last_token
from lockstep.model.network import Network
from lockstep.tasks.base import Task
from lockstep.tasks.long_inputs import ReadsInWindows

# Files that only some exports have, and that would change how a library reads the others.
OPTIONAL_FILES = (
    "model*.safetensors*",
    "chat_template.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


@runtime_checkable
class AddsLayer(Protocol):
    """A head that the family's own class can hold only with one more layer in the encoder."""

    def with_added_layer(self, model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The state of `model`, from the `weights` of the encoder and of this head."""


def auto_class_of(network: Network, name: str) -> Any:
    """The `transformers` class that the task `name` is exported as. A head that fits one names it as `auto_class`."""
    spec = network.tasks[name].spec
    if columns := getattr(network.tasks[name], "columns", None):
        problem = f"{name} reads {len(columns)} columns, which a `transformers` tokenizer cannot join as training did"
    elif auto_class := getattr(network.head(name), "auto_class", None):
        return auto_class
    elif spec.head:
        problem = f"tasks.{name}.head: {spec.head['_target_']} is your own head, which no `transformers` class can hold"
    else:
        problem = f"{name}: no `transformers` class can hold the head of the kind {spec.kind}"
    raise InputError(f"{problem}. Use format=onnx, or export another task with name=TASK.")


@torch.no_grad()
def plain_model(network: Network, name: str) -> Any:
    """The task `name` as a model of plain `transformers`, with the same logits, divided by its temperature."""
    task, head = network.tasks[name], network.head(name)
    auto_class = auto_class_of(network, name)
    if output_scale(task)[1].any() and head.output_names()[1] not in head.own:
        raise InputError(
            f"{name}: the {network.encoder.family} family's head has no bias, so its export could not give your units. "
            "Use format=onnx, or name another task."
        )
    config = network.encoder.pretrained.configured(**_label_config(task) | recipe_for(task).config)
    vars(config).pop("auto_map", None)  # it names code that the export does not have
    if getattr(config, "classifier_pooling", None) == "late" and head.pooling == "first":
        config.classifier_pooling = "bos"
    if isinstance(head, AddsLayer):
        config.num_hidden_layers += 1
    model = auto_class.from_config(config, dtype=torch.float32)
    prefix = "" if task.head == "vector" else f"{model.base_model_prefix}."
    weights = {prefix + key: value for key, value in network.encoder.model.state_dict().items()}
    weights |= {key: value for key, value in head.model.state_dict().items() if not key.startswith(LEARNT)}
    # Folded in, so that the logits are calibrated, or in the labels' units.
    factor, offset = (value / recipe_for(task).temperature for value in output_scale(task))
    if (factor != 1).any() or offset.any():
        weight, bias = head.output_names()
        weights[weight] = weights[weight] * factor[:, None]
        if bias in weights:
            weights[bias] = weights[bias] * factor + offset
    if isinstance(head, AddsLayer):
        weights = head.with_added_layer(model, weights)
    # Some classes build a pooler that they never read.
    unused = {key: value for key, value in model.state_dict().items() if key.startswith(f"{prefix}pooler.")}
    model.load_state_dict(unused | weights)
    return model.eval()


def _label_config(task: Task) -> dict[str, Any]:
    if task.head in ("masked_lm", "vector"):
        return {}
    labels = task.labels or [f"LABEL_{index}" for index in range(task.outputs)]
    if task.outputs == 1:
        labels = [task.name]
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "problem_type": problem_type(task),
    }


def plain_tokenizer(task: Task) -> Any:
    """A tokenizer that gives the tokens that training saw."""
    tokenizer = copy.deepcopy(task.tokenizer.pretrained)
    tokenizer.model_max_length = task.max_length
    tokenizer.chat_template = None  # training used none, and sentence-transformers would apply it
    for key in ("chat_template", "auto_map"):
        tokenizer.init_kwargs.pop(key, None)
    if not isinstance(task, ReadsInWindows):
        tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = "right"
    elif task.decided.truncate in ("left", "right"):
        tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = task.decided.truncate
    if recipe_for(task).prefix_space and tokenizer.is_fast:
        splitter = tokenizer.backend_tokenizer.pre_tokenizer
        steps: Any = splitter if isinstance(splitter, Sequence) else [splitter]
        for step in steps:
            if isinstance(step, ByteLevel):
                step.add_prefix_space = tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
    return tokenizer


def _match_padding(model: Any, tokenizer: Any) -> None:
    """Make `model` read the token that training read, also in a padded batch."""
    side = "left" if getattr(model.config, "summary_type", None) == "last" else "right"
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
    if not reads_last_token(model):
        return
    # Such a class skips the padding token, so that must not be the one which the tokenizer puts after each text.
    unfit = (tokenizer("a")["input_ids"][-1], tokenizer.unk_token_id)
    if tokenizer.pad_token_id == unfit[0]:
        spare = [at for at, token in tokenizer.added_tokens_decoder.items() if token.special and at not in unfit]
        tokenizer.pad_token_id = min(spare, default=tokenizer.pad_token_id)
    model.config.pad_token_id = tokenizer.pad_token_id


def export_tasks(network: Network, folders: Mapping[str, Path], encoder: str, metrics: dict[str, Any]) -> None:
    """Write tasks as folders that plain `transformers` loads. No folder changes until all have passed a trial.

    The model cards name the `encoder` that training started from, and quote `metrics`, which may be empty.
    """
    network.eval()
    with ExitStack() as stack:
        ready = {}
        for name, folder in folders.items():
            ready[name] = stack.enter_context(staged(folder, OPTIONAL_FILES))
            _write_task(network, name, ready[name])
            try_export(network, name, ready[name], auto_class_of(network, name))
        for name, folder in folders.items():
            write_card(ready[name], folder, render_card(network, name, encoder, metrics))


def export_task(network: Network, name: str, folder: Path, encoder: str, metrics: dict[str, Any]) -> None:
    """`export_tasks`, for one task."""
    export_tasks(network, {name: folder}, encoder, metrics)


def _write_task(network: Network, name: str, folder: Path) -> None:
    task, head = network.tasks[name], network.head(name)
    model, tokenizer, files = plain_model(network, name), plain_tokenizer(task), recipe_for(task).files
    _match_padding(model, tokenizer)
    if task.head == "vector":
        files = module_files(head.pooling, bool(head.normalize), model.config.hidden_size, task.max_length) | files
        files = with_own_settings(files, model.config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for file, content in files.items():
        if file.endswith(".npy"):
            np.save(folder / file, content)
        else:
            write_json(folder / file, content)
