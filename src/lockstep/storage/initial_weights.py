"""A network's first weights: the pretrained encoder's, an earlier model's, or a fine-tuned checkpoint's."""

import copy
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.model.heads import LEARNT, FamilyHead, Head, KindHead, output_names, output_scale, problem_type
from lockstep.model.network import Network
from lockstep.model.pretrained import Pretrained
from lockstep.storage.manifest import WEIGHTS, read_manifest
from lockstep.storage.saved_model import check_custom_head, read_weights
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

RELEVANT = ("relevant", "positive", "yes", "true", "1", "entailment")  # a reranker's names for its higher label


def new_network(
    pretrained: Pretrained, tasks: Mapping[str, Task], seed: int, dropout: float | str | None, init_from: Path | None
) -> Network:
    """A network to train, with the pretrained encoder's weights or those of the saved model in `init_from`."""
    pretrained = copy.copy(pretrained)
    if dropout is not None:
        pretrained.set_dropout(dropout)
    network = Network(pretrained, tasks, seed)
    if init_from:
        kept = start_from(network, init_from)
        log.info(f"Starting from {init_from / WEIGHTS}, with the heads of: {', '.join(kept) or 'no task'}.")
        pretrained.name = read_manifest(init_from)["encoder"]
    else:
        keep_fine_tuned_outputs(network)
    for name, task in tasks.items():
        if task.head == "masked_lm" and not task.spec.head and network.head(name).new:
            log.info(f"{init_from or pretrained.name} has no masked-LM head, so {name} starts with a new one.")
    return network


@torch.no_grad()
def start_from(network: Network, folder: Path) -> list[str]:
    """Copy into `network` the encoder saved in `folder`, and the heads of tasks with the same name, kind and `head`.

    If the labels have changed, a default head keeps the output of each label that is still there. Other default heads
    borrow what lies below a saved default head's output layer, such as a pooler. Returns the tasks whose heads were
    taken whole.
    """
    weights, saved = read_weights(folder), read_manifest(folder)["tasks"]
    for name, parameter in network.encoder.named_parameters():
        parameter.copy_(weights[f"encoder.{name}"])
    whole = []
    for name, task in network.tasks.items():
        head = network.head(name)
        if name in saved and _alike(task, saved[name]) and task.labels == saved[name]["labels"]:
            check_custom_head(network, name, weights, folder)
            _copy_parts(head, head.own, weights, donors=[name])
            whole.append(name)
        elif isinstance(head, FamilyHead | KindHead):
            _borrow(task, head, weights, saved, folder)
    return whole


def _borrow(task: Task, head: Head, weights: Mapping[str, Tensor], saved: Mapping[str, Any], folder: Path) -> None:
    """Give a default head that cannot be taken whole its shared labels' outputs, and the layers below them."""
    donors = [name for name in saved if saved[name]["spec"].get("head") is None and isinstance(head, FamilyHead)]
    if task.name in saved and _alike(task, saved[task.name]):
        donors.insert(0, task.name)
        if outputs := output_names(task, task.labels):
            rows = _shared_labels(outputs, output_names(task, saved[task.name]["labels"]))
            _copy_outputs(task, head, _weights_of_head(weights, task.name), rows, folder)
    output_layer = () if task.head == "masked_lm" else head.output_names()
    below = [part for part in head.own if part not in output_layer and not part.startswith(LEARNT)]
    _copy_parts(head, below, weights, donors)


def _copy_parts(head: Head, parts: Sequence[str], weights: Mapping[str, Tensor], donors: Sequence[str]) -> None:
    """Copy each of `parts` from the head of the first of the tasks `donors` that has it."""
    available: dict[str, Tensor] = {}
    for donor in reversed(donors):
        available |= _weights_of_head(weights, donor)
    for part in parts:
        if part in available:
            head.model.get_parameter(part).copy_(available[part])
            head.new.discard(part)


def _weights_of_head(weights: Mapping[str, Tensor], task: str) -> dict[str, Tensor]:
    prefix = f"heads.for_{task}.model."
    return {key.removeprefix(prefix): weight for key, weight in weights.items() if key.startswith(prefix)}


def _alike(task: Task, saved: Mapping[str, Any]) -> bool:
    spec = task.spec.model_dump(mode="json", include={"kind", "head"})
    has_the_same_head = bool(saved["decided"]["prototypes"]) == bool(task.decided.prototypes)
    return has_the_same_head and all(saved["spec"].get(key) == value for key, value in spec.items())


@torch.no_grad()
def keep_fine_tuned_outputs(network: Network) -> None:
    """If the encoder came with a head of a task's type, give the task its output for each label that they share."""
    pretrained = network.encoder.pretrained
    labels = [label for _, label in sorted(pretrained.config.id2label.items())]
    fitting = [task for task in network.tasks.values() if _has_encoders_head(network.head(task.name), pretrained)]
    kept = [task for task in fitting if _keep_outputs(task, network.head(task.name), pretrained, labels)]
    if fitting and not kept:
        log.warning(
            f"the head of {pretrained.name}, with the labels {labels!r:.120}, does not fit "
            f"{', '.join(task.name for task in fitting)}. A new output layer takes its place."
        )


def _has_encoders_head(head: Head, pretrained: Pretrained) -> bool:
    is_its_class = isinstance(head, FamilyHead) and type(head.model).__name__ in (pretrained.config.architectures or ())
    return is_its_class and head.kind != "masked_lm"


def _keep_outputs(task: Task, head: Head, pretrained: Pretrained, labels: list[str]) -> bool:
    """Copy what `task` can use of the encoder's output layer, which is for `labels`. Returns whether there was any."""
    rows = _fitting_rows(task, labels, pretrained.config.problem_type)
    if not rows:
        return False
    model, missing = pretrained.build(head.auto_class, num_hidden_layers=1)
    if head.output_names()[0] in missing:
        return False
    layer = {name: weight for name, weight in model.state_dict().items() if name in head.output_names()}
    if _gives_relevance(task) and len(labels) == 2:  # the log-odds of being relevant
        yes, no = (0, 1) if labels[0].casefold() in RELEVANT else (1, 0)
        layer = {name: weight[[yes]] - weight[[no]] for name, weight in layer.items()}
    _copy_outputs(task, head, layer, rows, pretrained.name)
    _standardise_outputs(task, head, list(rows))
    return True


def _gives_relevance(task: Task) -> bool:
    """Whether the task's one output only puts texts in order, so that any reranker's head can give it."""
    return task.head == "sequence" and task.outputs == 1 and not problem_type(task)


def _fitting_rows(task: Task, labels: list[str], given_type: str | None) -> dict[int, int]:
    """For each output of `task` that a head with these `labels` has too, its row there."""
    if _gives_relevance(task):
        return {0: 0} if len(labels) <= 2 else {}
    if given_type not in (None, problem_type(task)):
        return {}
    if task.outputs == len(task.labels):
        return _shared_labels(task.labels, labels)
    # A regression's output says nothing of what it measures, so only its name can match.
    named = problem_type(task) != "regression" or labels == [task.name]
    return {row: row for row in range(task.outputs)} if named and task.outputs == len(labels) else {}


def _shared_labels(labels: Sequence[str], earlier: Sequence[str]) -> dict[int, int]:
    """The place in `earlier` of each label that it has. Letter case counts only where that is needed to tell."""
    tells = any(len({label.casefold() for label in each}) < len(each) for each in (labels, earlier))
    spell = str if tells else str.casefold
    places = {spell(label): index for index, label in enumerate(earlier)}
    return {index: places[spell(label)] for index, label in enumerate(labels) if spell(label) in places}


def _copy_outputs(task: Task, head: Head, weights: Mapping[str, Tensor], rows: dict[int, int], source: object) -> None:
    """Copy these `rows` of an output layer in `weights`."""
    for name in head.output_names():
        if name in head.own:
            parameter = head.model.get_parameter(name)
            parameter[list(rows)] = weights[name][list(rows.values())].to(parameter.dtype)
    if task.decided.pretrained_output is None:
        task.decided.pretrained_output = len(rows) == task.outputs
    if task.decided.pretrained_output:
        head.new -= set(head.output_names())
    log.info(f"{task.name} takes {len(rows)} of its {task.outputs} outputs from {source}.")


def _standardise_outputs(task: Task, head: Head, rows: list[int]) -> None:
    """Rescale those `rows` of the output layer that give their logits in the users' units."""
    factor, offset = (each[rows].float() for each in output_scale(task))
    weight, bias = head.output_names()
    head.model.get_parameter(weight)[rows] /= factor[:, None]
    if bias in head.own:
        parameter = head.model.get_parameter(bias)
        parameter[rows] = (parameter[rows] - offset) / factor
