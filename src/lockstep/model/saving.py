"""The `model/` folder: safetensors, JSON and the tokenizer. It loads with no pickle and no network."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from lockstep.errors import InputError, LockstepError
from lockstep.files import replacing, write_json
from lockstep.model.manifest import FORMAT, MANIFEST, WEIGHTS, find_model, read_manifest
from lockstep.model.network import Network
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.base import Survey, kind_of
from lockstep.tasks.spec import TaskSpec


def save_description(network: Network, folder: Path, seed: int) -> None:
    """Everything but the weights. It does not change during a run."""
    pretrained = network.encoder.pretrained
    tasks = {
        name: {
            "spec": task.spec.model_dump(mode="json", exclude_defaults=True),
            "labels": task.labels,
            "metric": task.metric,
            "higher_is_better": task.higher_is_better,
            "survey": asdict(replace(task.survey, first_seen={})),
            "max_length": task.max_length,
        }
        for name, task in network.tasks.items()
    }
    write_json(folder / MANIFEST, {"format": FORMAT, "encoder": pretrained.name, "seed": seed, "tasks": tasks})
    pretrained.config.save_pretrained(folder)
    pretrained.tokenizer.pretrained.save_pretrained(folder)


def save_weights(weights: Mapping[str, Tensor], folder: Path, facts: Mapping[str, Any]) -> None:
    """`facts` (the step and its standing) go inside the same file, so the two cannot disagree."""
    with replacing(folder / WEIGHTS) as partial:
        try:
            save_file(dict(weights), partial, {"format": "pt", "lockstep": json.dumps(facts)})
        except SafetensorError as error:
            raise LockstepError(f"Cannot write {folder / WEIGHTS}: {error}") from None
        partial.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private


def saved_facts(folder: Path) -> dict[str, Any] | None:
    if not (folder / WEIGHTS).exists():
        return None
    with safe_open(folder / WEIGHTS, "pt") as file:
        return json.loads(file.metadata()["lockstep"])


def weights_digest(module: torch.nn.Module) -> str:
    checksum = 0
    for parameter in module.parameters():
        checksum = zlib.crc32(parameter.detach().contiguous().numpy().data, checksum)
    return f"{checksum:08x}"


def _weights(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(folder / WEIGHTS)
    except SafetensorError as error:
        raise InputError(f"{folder / WEIGHTS} is damaged: {error}") from None


def load_network(path: str | PathLike[str]) -> Network:
    """The saved network of a run folder or a `model/` folder, in evaluation mode."""
    folder = find_model(path)
    weights = _weights(folder)
    pretrained = Pretrained(str(folder), weights=False)
    tasks = {}
    for name, saved in read_manifest(folder)["tasks"].items():
        spec, survey = TaskSpec(**saved["spec"]), Survey(**saved["survey"])
        tasks[name] = kind_of(name, spec)(name, spec, survey, pretrained.tokenizer, saved["max_length"])
    with torch.random.fork_rng(devices=[]):
        network = Network(pretrained, tasks).to(next(iter(weights.values())).dtype)
    network.load_weights(weights)
    return network.eval()


@torch.no_grad()
def start_from(network: Network, folder: Path) -> list[str]:
    """Take a saved model's encoder, and the heads of tasks with the same name, kind and labels.

    Other heads borrow what lies below a saved head's output layer, such as a pooler. Returns the
    tasks whose heads were taken whole.
    """
    weights, saved = _weights(folder), read_manifest(folder)["tasks"]
    for name, parameter in network.encoder.named_parameters():
        parameter.copy_(weights[f"encoder.{name}"])
    kept = []
    for name, task in network.tasks.items():
        head = network.head(name)
        same = name in saved and (saved[name]["spec"]["kind"], saved[name]["labels"]) == (task.spec.kind, task.labels)
        outputs = () if same or task.head == "masked_lm" else head.output_names()
        for part in set(head.own) - set(outputs):
            keys = [f"heads.for_{donor}.model.{part}" for donor in ([name] if same else saved)]
            if key := next((key for key in keys if key in weights), None):
                head.model.get_parameter(part).copy_(weights[key])
                head.new.discard(part)
        kept += [name] * same
    return kept
