"""Build a network: for training, or from the description that a checkpoint holds."""

import copy
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from lockstep.errors import InputError
from lockstep.model.network import Network
from lockstep.model.pretrained import Pretrained
from lockstep.storage.initial_weights import keep_fine_tuned_outputs, start_from
from lockstep.storage.manifest import MANIFEST, WEIGHTS, read_manifest
from lockstep.storage.saved_model import load_description, save_description, save_weights
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)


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


def describe(network: Network, seed: int) -> dict[str, bytes]:
    """The files of a `model/` folder, by name, without the weights."""
    with tempfile.TemporaryDirectory() as folder:
        save_description(network, Path(folder), seed)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def network_from(description: Mapping[str, bytes]) -> tuple[Network, int]:
    """The network that `describe` described, with random weights, and its seed."""
    with _unpacked(description) as folder:
        manifest, (pretrained, tasks) = read_manifest(folder), load_description(folder)
        network = Network(pretrained, tasks)
    pretrained.name = manifest["encoder"]
    return network, manifest["seed"]


def manifest_in(description: Mapping[str, bytes]) -> dict[str, Any]:
    """The content of the `tasks.json` that `network_from` would read."""
    with _unpacked(description) as folder:
        return read_manifest(folder)


@contextmanager
def _unpacked(description: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in description.items():
            Path(folder, Path(name).name).write_bytes(content)
        yield Path(folder)


def save_model(network: Network, weights: Mapping[str, Tensor], folder: Path, seed: int, step: int) -> None:
    """Write a whole `model/` folder. Several ranks may call it at once, and take turns."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.exists() and not (folder / MANIFEST).is_file() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} exists and is no saved model. Choose another folder.")
        save_description(network, folder, seed)
        save_weights(weights, folder, {"step": step, "standing": None})
