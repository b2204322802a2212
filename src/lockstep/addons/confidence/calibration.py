"""What was fitted for a task after training, how it changes a prediction, and how a saved model holds it."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from lockstep.addons.confidence.class_vectors import ClassVectors, have_words
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.files import replacing
from lockstep.schema import Probability
from lockstep.tasks.batch import Batch

if TYPE_CHECKING:
    from lockstep.data.doc_set import DocSet
    from lockstep.tasks.base import Task

    Mixin = Task
else:
    Mixin = object  # the registry mixes `CalibratedTask` in

TUNED = "_tuned"  # ends the name of a split whose scores use thresholds that were tuned on its own rows
CLASS_VECTORS = "class_vectors.safetensors"  # `tasks.json` has its checksums


class CalibrationOptions(BaseModel):
    calibrate: bool | None = None  # None does so if there are enough validation rows


class ConfidenceOptions(CalibrationOptions):
    """A kind with these options and a logit for each label has a `confidence` in its results."""

    abstain: Probability | None = Field(None, description="the share of answers that must be right", examples=[0.95])


@dataclass(frozen=True)
class Threshold:
    """A task answers where its confidence is above `value`. At 1, it never does."""

    value: float
    sources: list[str]  # the fingerprints of the validation sets and the out-of-scope texts that it was fitted on


@dataclass(frozen=True)
class Calibration:
    """The default changes nothing, and a classifier's confidence is then its answer's probability."""

    temperature: float = 1.0  # divides the logits before they are decoded
    thresholds: dict[str, float] = field(default_factory=dict)  # by label: the probability above which it is predicted
    rows: int = 0  # how many validation rows those two were fitted on
    fingerprints: list[str] = field(default_factory=list)  # of the sources of those rows
    class_vectors: ClassVectors | None = None  # what the `confidence` compares an input with
    abstain_up_to: Threshold | None = None  # for the option `abstain`

    def summary(self) -> str:
        """One sentence for the terminal and the report."""
        if not self.thresholds:
            return f"The temperature is {self.temperature:g}, fitted on {self.rows:,} validation rows."
        low, high = min(self.thresholds.values()), max(self.thresholds.values())
        found = f"are {low:g}" if low == high else f"run from {low:g} to {high:g}"
        return f"The thresholds {found}, tuned on {self.rows:,} validation rows."

    def as_json(self) -> dict[str, Any]:
        """Its two keys in a task's part of `tasks.json`. Each is None if nothing was fitted."""
        of_logits = {key: getattr(self, key) for key in ("temperature", "thresholds", "rows", "fingerprints")}
        classes, threshold = self.class_vectors and self.class_vectors.sha256(), self.abstain_up_to
        confidence = {"classes": classes, "threshold": threshold and asdict(threshold)}
        return {
            "calibration": of_logits if self.rows else None,
            "confidence": confidence if classes or threshold else None,
        }


class CalibratedTask(Mixin):
    """A mixin of `Postprocessing`, and so of every task. It applies the task's `calibration`."""

    calibration = Calibration()

    @property
    def needs_vectors(self) -> bool:  # type: ignore[override]
        return self.calibration.class_vectors is not None or super().needs_vectors

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        logits = super().postprocess_logits(logits)
        return logits if self.calibration.temperature == 1 else logits / self.calibration.temperature

    def postprocess_docs(self, docs: list[Doc], logits: Tensor, vectors: Tensor | None, batch: Batch) -> list[Doc]:
        """A classifier's documents get their `confidence`."""
        docs = super().postprocess_docs(docs, logits, vectors, batch)
        if has_confidence(self):
            for doc, confidence in zip(docs, _confidences(self, docs, logits, vectors, batch), strict=True):
                doc.extras["confidence"] = confidence
        return docs

    def postprocess_result(self, result: dict[str, Any]) -> dict[str, Any]:
        """Under `abstain`, a result gets `abstained`, and loses its prediction if that is true."""
        result = super().postprocess_result(result)
        if "empty" in result and has_confidence(self):
            result = result | {"confidence": None}
        if wanted_accuracy(self) is None:
            return result
        threshold = self.calibration.abstain_up_to
        if result["confidence"] is not None and result["confidence"] > (threshold.value if threshold else -math.inf):
            return result | {"abstained": False}
        return result | {"prediction": None, "abstained": True}

    def scored_as(self, split: str, docs: DocSet) -> dict[str, Any]:
        """The rows that the thresholds were tuned on are scored without them, and with them in a further split."""
        same_content = docs.fingerprint in self.calibration.fingerprints and not docs.is_share
        if not (self.calibration.thresholds and (split == "val" or same_content)):
            return super().scored_as(split, docs)
        untuned = copy.copy(self)
        untuned.calibration = replace(self.calibration, thresholds={})
        return {split: untuned, split + TUNED: self}


def calibration_of(task: Task) -> Calibration:
    """`task.calibration`, which a type checker does not see."""
    return cast(CalibratedTask, task).calibration


def set_calibration(task: Task, calibration: Calibration, **changes: Any) -> None:
    cast(CalibratedTask, task).calibration = replace(calibration, **changes)


def has_confidence(task: Task) -> bool:
    return isinstance(task.options, ConfidenceOptions) and task.outputs == len(task.labels)


def wanted_accuracy(task: Task) -> float | None:
    """The option `abstain`, or None if the task always answers."""
    return task.options.abstain if isinstance(task.options, ConfidenceOptions) else None


def lacks_threshold(task: Task) -> bool:
    return wanted_accuracy(task) is not None and calibration_of(task).abstain_up_to is None


def _confidences(task: Task, predicted: list[Doc], logits: Tensor, vectors: Tensor | None, batch: Batch) -> list[float]:
    """For each `predicted` document, its label's probability, lowered if the input is unlike that label's rows.

    `logits` are calibrated. Where a kind's own `decode` gives no label, the likeliest one counts.
    """
    probabilities = logits.softmax(-1)
    pairs = zip(predicted, probabilities.argmax(-1).tolist(), strict=True)
    classes = torch.tensor([task.labels.ids.get(doc.labels[0], best) if doc.labels else best for doc, best in pairs])
    found = probabilities.gather(1, classes[:, None])[:, 0]
    if class_vectors := calibration_of(task).class_vectors:
        assert vectors is not None
        found = found * class_vectors.likeness(vectors, classes, have_words(batch.examples, task.tokenizer))
    return found.tolist()


def write_calibrations(tasks: Mapping[str, Task], folder: Path) -> dict[str, dict[str, Any]]:
    """Write the tasks' class vectors, or remove the file if they have none. Returns their keys for `tasks.json`."""
    tensors = {
        f"{name}.{part}": tensor
        for name, task in tasks.items()
        if (class_vectors := calibration_of(task).class_vectors)
        for part, tensor in class_vectors._asdict().items()
    }
    if tensors:
        with replacing(folder / CLASS_VECTORS) as partial:
            partial.write_bytes(save(tensors))
    else:
        (folder / CLASS_VECTORS).unlink(missing_ok=True)
    return {name: calibration_of(task).as_json() for name, task in tasks.items()}


def read_calibrations(tasks: Mapping[str, Task], records: Mapping[str, Any], folder: Path) -> tuple[str, ...]:
    """Give each task the calibration in its record. Returns the keys that hold it."""
    for name, task in tasks.items():
        set_calibration(task, _read_calibration(name, records[name], folder))
    return "calibration", "confidence"


def _read_calibration(name: str, record: Mapping[str, Any], folder: Path) -> Calibration:
    """That of the task `name`, whose part of the `tasks.json` in `folder` is `record`."""
    calibration, path = Calibration(**record.get("calibration") or {}), folder / CLASS_VECTORS
    if not (fitted := record.get("confidence")):
        return calibration
    try:
        classes = None
        if fitted["classes"]:
            tensors = load(path.read_bytes())
            classes = ClassVectors(*(tensors[f"{name}.{part}"] for part in ClassVectors._fields))
            if classes.sha256() != fitted["classes"]:
                raise ValueError
        threshold = Threshold(**fitted["threshold"]) if fitted["threshold"] else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. It is a part of the model.") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged, or does not fit tasks.json. Restore both from a copy.") from None
    return replace(calibration, class_vectors=classes, abstain_up_to=threshold)
