"""The `model/` folder: safetensors, JSON and the tokenizer. It loads with no pickle and no network."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lockstep import registry
from lockstep.errors import InputError, LockstepError
from lockstep.files import replacing, write_json
from lockstep.model.network import Network
from lockstep.model.pretrained import Pretrained
from lockstep.schema import validated
from lockstep.storage.manifest import (
    FORMAT,
    MANIFEST,
    SEEN,
    TASK_KEYS,
    WEIGHTS,
    check_imports,
    description_at,
    find_model,
    import_paths,
    read_manifest,
)
from lockstep.tasks.base import Task, higher_is_better
from lockstep.tasks.kinds import build_on_joined_tasks, kind_of
from lockstep.tasks.labels import Decisions, Survey
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def record_of(task: Task) -> dict[str, Any]:
    """A task as `tasks.json` holds it, without its state."""
    statistics = {name: value for name, value in task.survey.statistics.items() if name != "first_seen"}
    return {
        "spec": task.spec.model_dump(mode="json", exclude_defaults=True),
        "labels": list(task.labels),
        "metric": task.metric,
        "higher_is_better": higher_is_better(task),
        "max_length": task.max_length,
        "survey": vars(task.survey) | {"first_seen": {}, "statistics": statistics},
        "decided": asdict(replace(task.decided, metric=task.metric)),
    }


def task_from(name: str, record: Mapping[str, Any], tokenizer: Tokenizer, file: Path | str = MANIFEST) -> Task:
    """The task that `record_of` described in `file`, without its state. This imports its kind."""
    try:
        spec = validated(TaskSpec, record["spec"], f"tasks.{name}.")
        survey, decided = Survey(**record["survey"]), Decisions.of(record["decided"])
    except (InputError, TypeError) as error:
        raise InputError(f"{file} is damaged, from a later Lockstep, or needs a deleted add-on: {error}") from None
    return kind_of(name, spec)(name, spec, survey, decided, tokenizer)


def write_task_states(tasks: Mapping[str, Task], folder: Path) -> dict[str, dict[str, Any]]:
    """A task's *state* is what add-ons have fitted to it after training. They write any files of it to `folder`.

    Returns each task's further keys for `tasks.json`. A key's value is None where nothing was fitted.
    """
    states: dict[str, dict[str, Any]] = {name: {} for name in tasks}
    for write in registry.all_of("task_state", "write"):
        for name, keys in write(tasks, folder).items():
            states[name] |= keys
    return states


def _read_task_states(tasks: Mapping[str, Task], records: Mapping[str, Any], folder: Path) -> None:
    """Each add-on gives the tasks their state back, and returns the keys that it knows."""
    known = {*TASK_KEYS, "decided"}.union(
        *(read(tasks, records, folder) for read in registry.all_of("task_state", "read"))
    )
    for name, record in records.items():
        if unread := [f"`{key}`" for key, value in record.items() if value is not None and key not in known]:
            log.warning(
                f"{name} was saved with {' and '.join(unread)}, which only a missing add-on reads. "
                "Its predictions will differ from those of its run."
            )


def save_task_states(tasks: Mapping[str, Task], folder: Path) -> None:
    """Make the saved model in `folder` hold the state that each of `tasks` has now."""
    manifest = read_manifest(folder)
    for name, state in write_task_states(tasks, folder).items():
        manifest["tasks"][name] |= state
    write_json(folder / MANIFEST, manifest)


def save_description(network: Network, folder: Path, seed: int) -> None:
    """Write all but the weights to `folder`. A run does not change it."""
    pretrained = network.encoder.pretrained
    states = write_task_states(network.tasks, folder)
    tasks = {name: record_of(task) | states[name] for name, task in network.tasks.items()}
    write_json(folder / MANIFEST, {"format": FORMAT, "encoder": pretrained.name, "seed": seed, "tasks": tasks})
    pretrained.config.save_pretrained(folder)
    pretrained.tokenizer.pretrained.save_pretrained(folder)
    if network.seen is None:
        (folder / SEEN).unlink(missing_ok=True)
    else:
        with replacing(folder / SEEN) as partial:
            partial.write_bytes(network.seen)


def save_weights(weights: Mapping[str, Tensor], folder: Path, facts: Mapping[str, Any]) -> None:
    """Write `weights` to `folder`. `facts` (the step and its score) go in the same file, so the two always agree."""
    metadata = {"format": "pt", "lockstep": json.dumps(facts), "sha256": weights_sha256(weights)}
    with replacing(folder / WEIGHTS) as partial:
        try:
            save_file(dict(weights), partial, metadata)
        except SafetensorError as error:
            raise LockstepError(f"Cannot write {folder / WEIGHTS}: {error}") from None
        partial.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private


def saved_facts(folder: Path) -> dict[str, Any] | None:
    """The `facts` that `save_weights` wrote to `folder`, or None if it holds no weights."""
    if not (folder / WEIGHTS).exists():
        return None
    with _opened(folder) as file:
        return json.loads((file.metadata() or {}).get("lockstep", '{"step": null, "standing": null}'))


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The weights in `folder`, checked against their checksum if they have one."""
    with _opened(folder) as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        if (checksum := (file.metadata() or {}).get("sha256")) and checksum != weights_sha256(weights):
            raise ValueError("its weights do not match their checksum")
    return weights


@contextmanager
def _opened(folder: Path) -> Iterator[Any]:
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            yield file
    except (SafetensorError, ValueError) as error:
        raise InputError(f"{folder / WEIGHTS} is damaged: {error}. Restore it from a copy.") from None
    except OSError as error:
        raise InputError(f"Cannot read {folder / WEIGHTS}: {error.strerror or error}.") from None


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    """The SHA-256 of each name and its tensor's bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_custom_head(network: Network, name: str, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Refuse the saved weights of a user's head whose code now builds other parameters."""
    if (spec := network.tasks[name].spec.head) is None:
        return
    prefix = f"heads.for_{name}.model."
    saved = {key.removeprefix(prefix): weight.shape for key, weight in weights.items() if key.startswith(prefix)}
    built = {key: weight.shape for key, weight in network.head(name).model.named_parameters()}
    if differing := saved.items() ^ built.items():
        raise InputError(
            f"tasks.{name}.head: {spec['_target_']} has changed since {folder} was saved: "
            f"its parameter {min(differing)[0]} does not match."
        )


def load_description(folder: Path) -> tuple[Pretrained, dict[str, Task]]:
    """The encoder without its weights, and the tasks, as `save_description` wrote them to `folder`.

    It imports the tasks' kinds, so the caller first passes them to `check_imports`.
    """
    pretrained, records = Pretrained(str(folder), weights=False), read_manifest(folder)["tasks"]
    tasks = {name: task_from(name, record, pretrained.tokenizer, folder / MANIFEST) for name, record in records.items()}
    build_on_joined_tasks(tasks)
    _read_task_states(tasks, records, folder)
    return pretrained, tasks


def load_network(path: str | PathLike[str], trust_code: bool = False) -> Network:
    """The saved network of a run folder or a `model/` folder, in evaluation mode.

    With `trust_code`, its kinds and heads may be modules inside that folder.
    """
    folder = find_model(path)
    check_imports(import_paths(read_manifest(folder)), Path(path), trust_code)
    pretrained, tasks = load_description(folder)
    weights = read_weights(folder)
    with torch.random.fork_rng(devices=[]):
        network = Network(pretrained, tasks).to(next(iter(weights.values())).dtype)
    for name in tasks:
        check_custom_head(network, name, weights, folder)
    for name, parameter in network.named_parameters():
        if name not in weights or weights[name].shape != parameter.shape:
            raise InputError(f"{folder} is damaged: its weight {name} does not fit {MANIFEST} and config.json.")
    network.load_weights(weights)
    return network.eval()


def describe(network: Network, seed: int) -> dict[str, bytes]:
    """The files of a `model/` folder, by name, without the weights."""
    with tempfile.TemporaryDirectory() as folder:
        save_description(network, Path(folder), seed)
        return description_at(Path(folder))


def network_from(description: Mapping[str, bytes]) -> tuple[Network, int]:
    """The network that `describe` described, with random weights, and its seed."""
    with _unpacked(description) as folder:
        manifest, (pretrained, tasks) = read_manifest(folder), load_description(folder)
        network = Network(pretrained, tasks)
    pretrained.name, network.seen = manifest["encoder"], description.get(SEEN)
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
