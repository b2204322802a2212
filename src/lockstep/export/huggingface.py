"""One task as its family's own `AutoModelFor…` class, with tokenizer, label names and a model card."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel, Sequence

from lockstep.errors import InputError, LockstepError
from lockstep.export.model_card import CARD, MARK, MOVES, render_card, write_card
from lockstep.export.vector_export import write_modules
from lockstep.model.heads import PoolingHead
from lockstep.model.network import Network
from lockstep.tasks.base import Task
from lockstep.tasks.multilabel import Multilabel
from lockstep.tasks.ranking import Ranking
from lockstep.tasks.tagging import Tagging


def check_target(folder: Path) -> None:
    """Only an earlier export may be overwritten."""
    card = folder / CARD
    ours = card.is_file() and MARK.encode() in card.read_bytes()
    if folder.exists() and not ours and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"output: {folder} exists and is no earlier export. Choose another folder.")


def check_exportable(network: Network, name: str) -> None:
    """Refuse a task whose units its family's class cannot hold."""
    task, head = network.tasks[name], network.head(name)
    if task.output_scale[1] and not task.spec.head and head.output_names()[1] not in head.own:
        raise InputError(
            f"{name}: the {network.encoder.family} family's head has no bias, so its export could not give your units. "
            "Use format=onnx, or name another task."
        )


@torch.no_grad()
def plain_model(network: Network, name: str) -> Any:
    """The task `name` as a model of plain `transformers`, with the same logits, divided by its temperature."""
    check_exportable(network, name)
    task, head = network.tasks[name], network.head(name)
    changes: dict[str, Any] = {}
    if task.head != "masked_lm" and not task.pools_only:
        labels = [name] if task.outputs == 1 else task.labels or [f"LABEL_{i}" for i in range(task.outputs)]
        changes = {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
            "problem_type": task.problem_type,
        }
    if isinstance(task, Multilabel):
        changes["thresholds"] = task.label_thresholds()
    if isinstance(task, Ranking):  # or `CrossEncoder` would put its logits through a sigmoid
        changes["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
    model = head.auto_class.from_config(network.encoder.pretrained.configured(**changes), dtype=torch.float32)
    prefix = "" if task.pools_only else f"{model.base_model_prefix}."
    weights = {prefix + key: value for key, value in network.encoder.model.state_dict().items()}
    weights |= head.model.state_dict()
    # Folded in, so that the logits are calibrated, or in the labels' units.
    if (scale := [value / task.calibration.temperature for value in task.output_scale]) != [1.0, 0.0]:
        weight, bias = head.output_names()
        weights[weight] = weights[weight] * scale[0]
        if bias in weights:
            weights[bias] = weights[bias] * scale[0] + scale[1]
    # Some classes build a pooler that they never read.
    unused = {key: value for key, value in model.state_dict().items() if key.startswith(f"{prefix}pooler.")}
    model.load_state_dict(unused | weights)
    return model.eval()


def plain_tokenizer(task: Task) -> Any:
    """A tokenizer that gives the tokens that training saw."""
    tokenizer = copy.deepcopy(task.tokenizer.pretrained)
    tokenizer.model_max_length = task.max_length
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = "right"
    if isinstance(task, Tagging) and tokenizer.is_fast:  # tagging puts a space before every word, the first too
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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_card(folder, render_card(network, name, encoder, metrics))
        model.save_pretrained(folder)
        plain_tokenizer(task).save_pretrained(folder)
        if isinstance(head := network.head(name), PoolingHead):
            write_modules(task, head, model.config.hidden_size, folder)
        if isinstance(task, Tagging) and task.moves is not None:
            np.save(folder / MOVES, task.moves)
    except OSError as error:
        raise LockstepError(f"Cannot write {folder}: {error.strerror}.") from None
