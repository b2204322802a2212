"""What was fitted for a task after training, how it changes a prediction, and how a saved model holds it."""

from __future__ import annotations

import copy
import hashlib
import logging
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.functional import normalize

from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.files import RUN_RECORD, replacing
from lockstep.schema import Probability
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lockstep.data.doc_set import DocSet
    from lockstep.tasks.base import Task

    Mixin = Task
else:
    Mixin = object  # the registry mixes `CalibratedTask` in

log = logging.getLogger(__name__)

TUNED = "_tuned"  # ends the name of a split whose scores use thresholds that were tuned on its own rows
CLASS_VECTORS = "class_vectors.safetensors"  # `tasks.json` has its checksums
SHRINKAGE = 0.3  # of the covariance towards a sphere, since there may be fewer rows than dimensions
HALVING = 3.0  # the multiple of a training row's usual squared distance that halves the confidence
LEAST_VARIANCE = 1e-10  # under it, a class's rows differ by rounding only


class CalibrationOptions(BaseModel):
    calibrate: bool | None = None  # None does so if there are enough validation rows


class ConfidenceOptions(CalibrationOptions):
    """A kind with these options and a logit for each label has a `confidence` in its results."""

    abstain: Probability | None = Field(None, description="the share of answers that must be right", examples=[0.95])


class ClassVectors(NamedTuple):
    """What a classifier's `confidence` compares an input with. Vectors have unit length before they are whitened.

    The confidence is the answer's probability, lowered by how far the input's vector lies from the training vectors of
    that class. The distance is Mahalanobis's, with one covariance for all classes (Lee et al., 2018).
    """

    whitening: Tensor  # [hidden size, hidden size]. After it, a training row lies at about 1 from its class's mean.
    means: Tensor  # [labels, hidden size], whitened. NaN for a label with no rows.
    out_of_scope: Tensor  # [texts, hidden size], whitened. There may be none.
    needs_words: Tensor  # [labels]. Whether all of the label's rows had a letter or a digit.

    @classmethod
    def fit(
        cls, vectors: Tensor, classes: Tensor, has_words: Tensor, out_of_scope: Tensor, labels: int
    ) -> ClassVectors | None:
        """From each training row's vector, class and `has_words`. None if no class has rows that differ."""
        vectors, counts = normalize(vectors), classes.bincount(minlength=labels).double()
        means = vectors.new_zeros(labels, vectors.shape[1]).index_add(0, classes, vectors) / counts[:, None]
        offsets = vectors - means[classes]
        varies = offsets.square().mean(1) > LEAST_VARIANCE
        if not varies.any():
            return None
        offsets, sizes = offsets[varies], counts[classes][varies]
        covariance, identity = offsets.T @ offsets / len(offsets), torch.eye(vectors.shape[1], dtype=vectors.dtype)
        covariance = (1 - SHRINKAGE) * covariance + SHRINKAGE * covariance.diagonal().mean() * identity
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False).T

        # A row lies nearer to a fit that it was part of. This is its distance if it had been left out.
        own, factor = (offsets @ whitening).square().sum(1), sizes / (sizes - 1)
        leverage = (1 - SHRINKAGE) * factor * own / len(offsets)
        whitening = whitening / (own * factor**2 / (1 - leverage).clamp(min=0.01)).median().sqrt()

        parts = (whitening, means @ whitening, normalize(out_of_scope) @ whitening)
        whitening, means, out_of_scope = (part.float().contiguous() for part in parts)
        return cls(whitening, means, out_of_scope, classes[~has_words].bincount(minlength=labels) == 0)

    def likeness(self, vectors: Tensor, classes: Tensor, has_words: Tensor) -> Tensor:
        """For each input, from 0 to 1: how like the training rows of its class it is."""
        points = normalize(vectors) @ self.whitening.double()
        squared = (points - self.means[classes]).square().sum(1)
        likeness = 1 / (1 + (squared / HALVING) ** 2)
        if len(self.out_of_scope):
            nearest = torch.cdist(points, self.out_of_scope.double()).amin(1).square()
            likeness /= 1 + (squared / nearest) ** 2
        # A small encoder gives "???" the very vector of a class whose rows are questions.
        return likeness.nan_to_num(1.0) * (has_words | ~self.needs_words[classes])

    def sha256(self) -> str:
        return hashlib.sha256(b"".join(part.numpy().tobytes() for part in self)).hexdigest()


def have_words(examples: Sequence[Example], tokenizer: Tokenizer) -> Tensor:
    """For each example, whether it has a letter or a digit that the tokenizer knows."""

    def has_words(ids: Any) -> bool:
        return any(map(str.isalnum, tokenizer.pretrained.decode(ids, skip_special_tokens=True)))

    return torch.tensor([has_words(each.ids[:8]) or has_words(each.ids) for each in examples], dtype=torch.bool)


@dataclass(frozen=True)
class Threshold:
    """A task answers where its confidence is above `value`. At 1, it never does."""

    value: float
    sources: list[str]  # the fingerprints of the validation sets and the out-of-scope texts that it was fitted on
    reachable: float | None = None  # the highest accuracy that any threshold shows there, if that was recorded

    def limit(self) -> str:
        return f"With a margin of one standard error, the highest accuracy that you can ask for is {self.reachable:g}."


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

    def is_out_of_scope(self, label: str) -> bool:
        """Under `abstain`, a row whose label the model lacks is a text of no class."""
        return (wanted_accuracy(self) is not None and not self.labels.knows(label)) or super().is_out_of_scope(label)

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


def why_it_never_answers(task: Task, model: Path | None = None) -> str | None:
    """For a task whose `abstain` is out of reach: the cause and the remedy. `model` is the folder that holds it."""
    threshold, accuracy = calibration_of(task).abstain_up_to, wanted_accuracy(task)
    if accuracy is None or threshold is None or threshold.value < 1:
        return None
    cause = f"{task.name} abstains on EVERY input: no threshold shows an accuracy of {accuracy:g} on validation."
    if threshold.reachable == 0:
        return f"{cause} None shows any accuracy, so train a better model."
    is_in_run = model and model.name == "model" and (model.parent / RUN_RECORD).is_file()
    run_dir = shlex.quote(str(model.parent)) if model and is_in_run else "RUN"
    command = f"`lockstep abstain run_dir={run_dir} name={task.name} accuracy={threshold.reachable or 'LEVEL'}`"
    if threshold.reachable:
        cause += f" {threshold.limit()}"
    return f"{cause} Set a lower one with {command}{'' if is_in_run else ', and then copy or export the model again'}."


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
    """Give each task the calibration in its record. Returns the keys that hold it.

    Whatever opens a model or an export comes through here, so this is where a task that never answers says so.
    """
    for name, task in tasks.items():
        set_calibration(task, _read_calibration(name, records[name], folder))
        if reason := why_it_never_answers(task, folder):
            log.warning(reason)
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
