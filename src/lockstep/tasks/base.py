"""`Task`: what training and prediction ask of a kind.

Whatever else a kind can do, such as being distilled or drawn in the report, is an optional protocol in the package that
calls it. `docs/reference/hooks.md` lists them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.base import DocReader
from lockstep.readers.labels import LabelReader
from lockstep.registry import extensible
from lockstep.schema import validated
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.labels import Decisions, Labels, Survey, labels_of
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torchmetrics import Metric

    from lockstep.data.doc_set import DocSet

# What has a row of logits: each text, or for the last three each pick. A "vector" head pools, and has no layers.
HeadType = Literal["sequence", "vector", "token", "span", "masked_lm"]


class ReaderOfSpec(Protocol):
    """A subclass of `DocReader`, or a function that chooses one."""

    def __call__(self, spec: TaskSpec, /) -> DocReader: ...


@extensible
class Postprocessing:
    """The steps around `Task.decode`. They change nothing, unless an add-on extends them."""

    needs_vectors = False  # whether `postprocess_docs` gets each example's pooled vector

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        """The logits that `decode` gets."""
        return logits

    def postprocess_docs(self, docs: list[Doc], logits: Tensor, vectors: Tensor | None, batch: Batch) -> list[Doc]:
        """The documents that `decode` has made of `logits`."""
        return docs

    def postprocess_result(self, result: dict[str, Any]) -> dict[str, Any]:
        """What the user gets for one input. No score depends on it."""
        return result

    def is_out_of_scope(self, label: str) -> bool:
        """Whether the right answer to a row with this true label is to give none. The scores leave such a row out."""
        return False

    def scored_as(self, split: str, docs: "DocSet") -> dict[str, Self]:
        """Each version of this task that scores `docs`, by the key of its scores in `metrics.json`. One is `split`."""
        return {split: self}


class Task(Postprocessing, ABC):
    """One task. A kind must write `encode`, `loss` and `decode`.

    Attributes:
        spec: Its keys in the task file.
        survey: The labels and statistics of its training data.
        decided: What its first run decided, where the keys left a choice.
        max_length: The most tokens in a window, special tokens included.
        options: The kind's own settings, as its `Options`.
        labels: The names of its classes or tags, in the order of the outputs.
        parameters: Its `new_parameters`, as the network that holds this task has learnt them. Read them with `learnt`.
    """

    reader: ClassVar[ReaderOfSpec] = LabelReader
    head: ClassVar[HeadType] = "sequence"
    # What `Example.target` has a fixed number of values for. Unless that is the whole example, the loss must be
    # a sum over windows, and a long example's windows may then go to different micro-batches.
    targets_per: ClassVar[Literal["example", "window", "pick"]] = "example"
    # With "batch", `loss` gets the logits and the examples of the whole global batch, on any layout.
    loss_over: ClassVar[Literal["example", "batch"]] = "example"
    # Which of the task keys `weight` and `label_smoothing` the loss applies. Each class with a `loss` lists its own.
    loss_keys: ClassVar[tuple[str, ...]] = ()
    # Whether scoring gives `loss`, `metric_inputs` and `decode` the logits and the batch as training does, so that
    # large logits are reduced before anything is copied. Otherwise, and in prediction, they are float64 on the CPU.
    scores_on_device: ClassVar[bool] = False
    default_metric: str = "loss"

    class Options(BaseModel):
        """The task key `options`. A subclass declares a field for each."""

        model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    def __init__(self, name: str, spec: TaskSpec, survey: Survey, decided: Decisions, tokenizer: Tokenizer) -> None:
        self.name, self.spec, self.survey, self.decided = name, spec, survey, decided
        self.tokenizer, self.max_length = tokenizer, decided.max_length
        earlier = {key: value for key, value in decided.options.items() if key in self.Options.model_fields}
        self.options: Any = validated(self.Options, earlier | spec.options, f"tasks.{name}.options.")
        decided.options = self.options.model_dump(mode="json")
        self.labels: Labels = labels_of(name, spec, survey)
        self.parameters: Mapping[str, Tensor] = {}
        inputs = self.reader(spec).input_count
        if self.max_length < tokenizer.special_tokens(min(inputs, 2)) + inputs:
            raise self.error("max_length", f"{self.max_length} leaves no room for text beside the special tokens.")

    def error(self, key: str, message: str) -> InputError:
        """The error to raise about one of this task's keys."""
        return InputError(f"tasks.{self.name}.{key}: {message}")

    # Training

    @property
    def outputs(self) -> int:
        """Logits per text, or per pick."""
        return len(self.labels)

    def new_parameters(self) -> dict[str, Tensor]:
        """The first values of any parameters that `loss` and `decode` use, by name, such as a CRF's transitions.

        They belong to the task's head, and are trained and saved with it. Torch's generator is seeded for the call.
        """
        return {}

    def learnt(self, name: str, logits: Tensor) -> Tensor:
        """One of `new_parameters`, with the type and device of `logits`. It has a gradient if they have one."""
        parameter = self.parameters[name]
        return (parameter if logits.requires_grad else parameter.detach()).to(logits)

    @abstractmethod
    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        """One example per document, labelled or not. The result is cached, so it must not be random."""

    def augment(self, example: Example, key: tuple[int | str, ...]) -> Example:
        """Change an example each time it is drawn, with `generator_for(*key)`. Its weight must stay."""
        return example

    @abstractmethod
    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The loss **summed** over the batch. Lockstep divides it by the global batch's total weight."""

    def label_lines(self, example: Example, tokens: list[str]) -> dict[str, str]:
        """What is printed of the first training row's label, by heading."""
        doc = example.doc
        label = self.answer(replace(doc, labels=list(map(self.labels.name, doc.labels))) if doc.labels else doc)
        return {} if label is None else {"label": repr(label)}

    # Scoring

    @property
    def metric(self) -> str:
        """The name of the score that chooses the best model."""
        return self.spec.metric or self.decided.metric or self.default_metric

    def metrics(self) -> dict[str, "Metric"]:
        """New torchmetrics, by name. Each one's `higher_is_better` gives its direction.

        The shipped kinds import them here, since torchmetrics loads SciPy and matplotlib, which predicting never needs.
        """
        return {}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Any, ...]:
        """The arguments of each metric's `update`. They must be on the CPU, as `logits` are by default."""
        return logits, batch.tensor(batch.target)

    # Predicting

    @abstractmethod
    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        """For each example, a document with what is predicted. By default `logits` are float64, on the CPU."""

    def answer(self, doc: Doc) -> Any:
        """What a true or predicted document says, as plain values. None if it says nothing."""
        if doc.values is not None:
            return doc.values[0] if len(doc.values) == 1 else doc.values
        if doc.labels and getattr(self.reader, "annotation", None) == "label":
            return doc.labels[0]
        return doc.labels if doc.tags is None else doc.tags

    def result(self, doc: Doc) -> dict[str, Any]:
        """What `predict` gives for a predicted document. For an empty input, `doc` is empty too."""
        result = {"prediction": self.answer(doc)}
        if doc.scores is not None:
            result["score"] = doc.scores if isinstance(result["prediction"], list) else doc.scores[0]
        elif result["prediction"] is None:
            result["score"] = None
        return result | doc.extras


def higher_is_better(task: Task) -> bool:
    """Of the task's main metric."""
    return task.metric != "loss" and task.metrics()[task.metric].higher_is_better is not False


def examples_of(task: Task, docs: Sequence[Doc]) -> list[Example]:
    """What `task.encode` gives, with each example's document. A row's weight multiplies the example's."""
    examples = task.encode(docs)
    for example, doc in zip(examples, docs, strict=True):
        example.doc, example.weight = doc, example.weight * doc.meta.weight
    return examples


def refuse_keys(task: Task, *keys: str) -> None:
    """Refuse those of the task keys `keys` that are set. They mean nothing to the task's kind."""
    for key, field in TaskSpec.model_fields.items():
        if key in keys and getattr(task.spec, key) != field.default:
            raise task.error(key, f"the kind {task.spec.kind} does not use it. Remove the key.")
