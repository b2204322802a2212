"""One task as its family's own `AutoModelFor…` class, with tokenizer, label names and a model card."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel, Sequence

from lockstep.errors import InputError, LockstepError
from lockstep.export.model_card import render_card, write_card
from lockstep.files import write_json
from lockstep.model.heads import PoolingHead
from lockstep.model.network import Network
from lockstep.model.sentence_modules import module_files
from lockstep.tasks.base import Task


def check_exportable(network: Network, name: str) -> None:
    """Refuse a task whose units its family's class cannot hold."""
    task, head = network.tasks[name], network.head(name)
    if task.scale_per_output()[1].any() and not task.spec.head and head.output_names()[1] not in head.own:
        raise InputError(
            f"{name}: the {network.encoder.family} family's head has no bias, so its export could not give your units. "
            "Use format=onnx, or name another task."
        )


@torch.no_grad()
def plain_model(network: Network, name: str) -> Any:
    """The task `name` as a model of plain `transformers`, with the same logits, divided by its temperature."""
    check_exportable(network, name)
    task, head = network.tasks[name], network.head(name)
    config = network.encoder.pretrained.configured(**_label_config(task) | task.export_recipe().config)
    model = head.auto_class.from_config(config, dtype=torch.float32)
    prefix = "" if task.pools_only else f"{model.base_model_prefix}."
    weights = {prefix + key: value for key, value in network.encoder.model.state_dict().items()}
    weights |= head.model.state_dict()
    # Folded in, so that the logits are calibrated, or in the labels' units.
    factor, offset = (value / task.calibration.temperature for value in task.scale_per_output())
    if (factor != 1).any() or offset.any():
        weight, bias = head.output_names()
        weights[weight] = weights[weight] * factor[:, None]
        if bias in weights:
            weights[bias] = weights[bias] * factor + offset
    # Some classes build a pooler that they never read.
    unused = {key: value for key, value in model.state_dict().items() if key.startswith(f"{prefix}pooler.")}
    model.load_state_dict(unused | weights)
    return model.eval()


def _label_config(task: Task) -> dict[str, Any]:
    if task.head == "masked_lm" or task.pools_only:
        return {}
    labels = task.labels or [f"LABEL_{index}" for index in range(task.outputs)]
    if task.outputs == 1:
        labels = [task.name]
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "problem_type": task.problem_type,
    }


def plain_tokenizer(task: Task) -> Any:
    """A tokenizer that gives the tokens that training saw."""
    tokenizer = copy.deepcopy(task.tokenizer.pretrained)
    tokenizer.model_max_length = task.max_length
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = "right"
    if task.export_recipe().prefix_space and tokenizer.is_fast:
        splitter = tokenizer.backend_tokenizer.pre_tokenizer
        steps: Any = splitter if isinstance(splitter, Sequence) else [splitter]
        for step in steps:
            if isinstance(step, ByteLevel):
                step.add_prefix_space = tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
    return tokenizer


def export_task(network: Network, name: str, folder: Path, encoder: str, metrics: dict[str, Any]) -> None:
    """Write one task as a folder that plain `transformers` loads.

    Args:
        network: The trained network.
        name: The task.
        folder: Where to write. A model card that was edited there is kept.
        encoder: The name of the encoder that training started from, for the card.
        metrics: The content of the run's `metrics.json`, or nothing.
    """
    task, model = network.tasks[name], plain_model(network, name)
    files, head = task.export_recipe().files, network.head(name)
    if isinstance(head, PoolingHead):
        files = module_files(head.pooling, bool(head.normalize), model.config.hidden_size, task.max_length) | files
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_card(folder, render_card(network, name, encoder, metrics))
        model.save_pretrained(folder)
        plain_tokenizer(task).save_pretrained(folder)
        for file, content in files.items():
            if file.endswith(".npy"):
                np.save(folder / file, content)
            else:
                write_json(folder / file, content)
    except OSError as error:
        raise LockstepError(f"Cannot write {folder}: {error.strerror}.") from None
