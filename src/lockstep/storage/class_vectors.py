"""`class_vectors.safetensors`: what the tasks' `confidence` compares an input with. `tasks.json` has its checksums."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save

from lockstep.errors import InputError
from lockstep.files import replacing
from lockstep.storage.manifest import MANIFEST
from lockstep.tasks.base import Task
from lockstep.tasks.confidence import ClassVectors, Threshold

CLASS_VECTORS = "class_vectors.safetensors"


def write_class_vectors(tasks: Mapping[str, Task], folder: Path) -> None:
    """Write those that `tasks` have. If they have none, `folder` is left without the file."""
    tensors = {
        f"{name}.{part}": tensor
        for name, task in tasks.items()
        if task.confidence and task.confidence.classes
        for part, tensor in task.confidence.classes._asdict().items()
    }
    if not tensors:
        return (folder / CLASS_VECTORS).unlink(missing_ok=True)
    with replacing(folder / CLASS_VECTORS) as partial:
        partial.write_bytes(save(tensors))


def restore_confidence(tasks: Mapping[str, Task], records: Mapping[str, Any], folder: Path) -> None:
    """Give each of `tasks` the `confidence` that its record in the `tasks.json` of `folder` describes."""
    fitted = {name: record["confidence"] for name, record in records.items() if record.get("confidence")}
    path = folder / CLASS_VECTORS
    try:
        tensors = load(path.read_bytes()) if any(record["classes"] for record in fitted.values()) else {}
        for name, record in fitted.items():
            classes = None
            if record["classes"]:
                classes = ClassVectors(*(tensors[f"{name}.{part}"] for part in ClassVectors._fields))
                if classes.sha256() != record["classes"]:
                    raise ValueError
            threshold = Threshold(**record["threshold"]) if record["threshold"] else None
            if unfitted := tasks[name].confidence:
                tasks[name].confidence = replace(unfitted, classes=classes, threshold=threshold)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. It is a part of the model.") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or does not fit {MANIFEST}. Restore both from a copy.") from None
