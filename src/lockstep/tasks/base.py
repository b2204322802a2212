"""`Task`: all that Lockstep asks of a kind, from the columns that it reads to its export."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.errors import InputError, suggest
from lockstep.imports import resolve
from lockstep.readers.cells import is_empty_text
from lockstep.readers.rows import Field, OwnShape, Row, Shape
from lockstep.readers.sources import Source
from lockstep.tasks import KINDS
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.calibration import Calibration, Calibrator
from lockstep.tasks.confidence import Confidence
from lockstep.tasks.explainer import Explainer, TagExplainer
from lockstep.tasks.export_recipe import ExportRecipe, default_recipe
from lockstep.tasks.long_inputs import fitted
from lockstep.tasks.spec import TaskSpec, Truncation
from lockstep.tasks.survey import (
    MISSING,
    Doubt,
    Survey,
    doubts_about_label_lists,
    doubts_about_labels,
    doubts_about_spellings,
    doubts_about_tags,
)
from lockstep.tasks.tokenizer import Tokenizer

HeadType = Literal["sequence", "token", "span", "masked_lm"]
Scale = float | Tensor  # one number for all outputs, or one for each


class Columns(dict[str, Any]):
    """A part of a result that has a column for each of its keys, where `predict` writes a table."""


class Task(ABC):
    """One task. A row's values are its inputs and then its label, which is None when predicting.

    A kind must write `encode`, `loss` and `decode`. Everything else has a default.

    Args:
        name: The task's name in the task file.
        spec: Its keys.
        survey: The labels and statistics of its training data.
        tokenizer: The encoder's.
        max_length: The most tokens in a window, special tokens included.
    """

    # The data
    label_shape: ClassVar[Shape | OwnShape | None] = Shape.LABEL
    max_texts: ClassVar[int | None] = 2  # the most columns that `text` may name
    skipped_when: ClassVar[str] = "no label"  # what the rows have whose last value is None
    can_truncate: ClassVar[bool] = False  # `encode` calls `windows`, and so honours the task key `truncate`
    grouped_by: ClassVar[str] = "text"  # what rows with one of their `group_keys` in common share, for messages

    # The head
    head: ClassVar[HeadType] = "sequence"
    pools_only: ClassVar[bool] = False  # the head has no layers, so the logits are the pooled hidden states
    trains_bias: ClassVar[bool] = True  # False if adding one number to all logits leaves the loss as it is

    # The loss
    # What `Example.target` has a fixed number of values for. Unless that is the whole example, the loss must be
    # a sum over windows, and a long example's windows may then go to different micro-batches.
    targets_per: ClassVar[Literal["example", "window", "pick"]] = "example"
    # With "batch", `loss` gets the logits and the examples of the whole global batch, on any layout.
    loss_over: ClassVar[Literal["example", "batch"]] = "example"

    # With `joins`, its answers need those of the joined task, which becomes its `host`. See `build_on`.
    builds_on_host: ClassVar[bool] = False
    host: "Task | None" = None

    # The task's keys
    default_metric: ClassVar[str] = "loss"
    default_options: ClassVar[dict[str, Any]] = {}  # a subclass's add to its parent's
    unused_keys: ClassVar[tuple[str, ...]] = ()  # task keys that mean nothing to this kind, and are refused
    # Which of the task keys `weight` and `label_smoothing` this kind honours. A subclass that has its own `loss`
    # or `encode` must list them again.
    loss_keys: ClassVar[tuple[str, ...]] = ()

    # The trained model
    result_keys: ClassVar[tuple[str, ...]] = ("prediction", "score")  # a kept column cannot have these names
    problem_type: ClassVar[str | None] = None  # tells `transformers.pipeline` how to read the logits
    calibration = Calibration()  # replaced at the end of a run, and when a saved model is loaded
    confidence: Confidence | None = None  # the same, for a kind whose results have a `confidence`

    def __init__(self, name: str, spec: TaskSpec, survey: Survey, tokenizer: Tokenizer, max_length: int) -> None:
        self.name, self.spec, self.survey = name, spec, survey
        self.tokenizer, self.max_length = tokenizer, max_length
        defaults = self.option_defaults()
        for key in spec.options.keys() - defaults.keys():
            hint = suggest(key, defaults) if defaults else "This kind has none."
            raise self.error(f"options.{key}", f"unknown option. {hint}")
        self.options = defaults | spec.options
        columns = spec.label_column if isinstance(spec.label_column, tuple) else ()
        self.labels = list(spec.labels or map(str, columns or sorted_labels(survey.counts)))
        if not spec.labels:
            self.labels += survey.inherited
        self.label_ids = {label: index for index, label in enumerate(self.labels)}
        if len(self.label_ids) < len(self.labels):
            raise self.error("labels", "a label is listed twice.")
        # YAML writes these two in lower case, and Python's and pandas' files with a capital.
        self.label_ids = {k.title(): i for k, i in self.label_ids.items() if k in ("true", "false")} | self.label_ids
        self._inputs = inputs = len(self.input_fields(spec))
        if max_length < tokenizer.special_tokens(min(inputs, 2)) + inputs:
            raise self.error("max_length", f"{max_length} leaves no room for text beside the special tokens.")
        self.metric = spec.metric or self.default_metric

    @classmethod
    def option_defaults(cls) -> dict[str, Any]:
        """The `default_options` of this class and all its parents. The nearest class wins."""
        defaults: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            defaults |= vars(base).get("default_options", {})
        return defaults

    def error(self, key: str, message: str) -> InputError:
        """The error to raise about one of this task's keys."""
        return InputError(f"tasks.{self.name}.{key}: {message}")

    def build_on(self, host: "Task") -> None:
        """Take the joined task as `host`, or refuse it. A kind with `builds_on_host` gets this call before `encode`.

        Outside training, the host's head then also runs on this task's batches, in the same pass of the encoder. Its
        outputs follow this task's own in each row of `logits`. So both must have the same type of `head`.
        """
        self.host = host

    # Reading and checking the data

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        """The columns that a prediction needs."""
        return [Field("text", Shape.TEXT, column) for column in spec.text_columns]

    @classmethod
    def fields(cls, spec: TaskSpec) -> list[Field]:
        """The columns that training needs: the inputs, and then the label."""
        label = [Field("label", cls.label_shape, spec.label_column)] if cls.label_shape else []
        return cls.input_fields(spec) + label

    @classmethod
    def labels_in(cls, label: Any) -> Iterable[str]:
        """The names that one row's label adds to the task's labels."""
        if isinstance(label, str):
            return [label]
        return label if isinstance(label, list) else []

    @classmethod
    def traits_of(cls, label: Any) -> Iterable[str]:
        """Facts about one row's label that the survey should count."""
        return []

    @classmethod
    def traits_of_row(cls, row: Row) -> Iterable[str]:
        """The same, for a kind whose facts are also about the inputs."""
        return cls.traits_of(row.values[-1])

    def check_labels(self, found: Survey) -> list[str]:
        """Refuse a source with labels that the task lacks, or return warnings about it."""
        for label in found.counts:
            if not self.knows(label):
                known = f"tasks.{self.name}.labels" if self.spec.labels else f"{self.name}'s training data"
                hint = suggest(label, self.labels)
                if MISSING.fullmatch(label):
                    hint = f"If it marks an unlabelled row, list it in tasks.{self.name}.skip_labels."
                raise InputError(f"{found.first_seen[label]}: the label {label[:80]!r} is not in {known}. {hint}")
        return []

    def check_columns(self, source: Source) -> list[str]:
        """Refuse a source whose columns cannot be the ones that were meant, or return warnings about it."""
        return []

    def doubts(self) -> list[Doubt]:
        """What looks wrong in the survey of the training data. `doctor` lists it, and a grave one stops `train`."""
        if self.label_shape is Shape.LABEL:
            return [*doubts_about_labels(self), *doubts_about_spellings(self)]
        if self.label_shape is Shape.LABELS:
            return [*doubts_about_labels(self), *doubts_about_label_lists(self), *doubts_about_spellings(self)]
        if self.label_shape is Shape.TAGS:
            return [*doubts_about_tags(self), *doubts_about_spellings(self)]
        return []

    def note_on_cut_rows(self) -> str:
        """What the rows lose whose examples are `truncated`, and the remedy. It follows "3 of 80 train rows"."""
        if self.can_truncate:
            return f"are cut to fit {self.max_length} tokens. To read them whole, set tasks.{self.name}.truncate=false."
        return f"are cut to fit {self.max_length} tokens. To cut fewer, raise tasks.{self.name}.max_length."

    # Splitting the data

    def group_keys(self, row: Row) -> list[Sequence[Any]]:
        """Rows with a key in common stay on one side of a split. By default they are copies of an input.

        A key is a sequence of texts, whose case, spacing and order do not count. The row may have no label.
        """
        return [row.values[: self._inputs]]

    def strata(self, label: Any) -> Iterable[str]:
        """The classes that a row with this label counts in. A split gives each side its share of every one."""
        return self.labels_in(label) if self.label_shape else []

    # Labels

    def knows(self, label: str) -> bool:
        """Whether `label` is one of `labels`, by name or by number."""
        return label in self.label_ids or self._numbers_the_labels(label)

    def label_id(self, label: str, row: Row) -> int:
        """The position of `label` in `labels`. An unknown one is refused with the row's file and line."""
        if not self.knows(label):
            raise InputError(f"{row.where}: the label {label[:80]!r} is not in tasks.{self.name}.labels.")
        return self.label_ids[label] if label in self.label_ids else int(label)

    def label_name(self, label: str) -> str:
        """The name of a label that a file may give by its number. An unknown one stays as it is."""
        return self.labels[self.label_id(label, Row((), "", 0))] if self.knows(label) else label

    def _numbers_the_labels(self, label: str) -> bool:
        """Whether `label` is a position in `labels`, as in files that hold 0 and 1 for named classes."""
        named = self.spec.labels and not any(name.isdecimal() for name in self.spec.labels)
        return bool(named and label.isdecimal() and len(label) < 10 and int(label) < len(self.labels))

    def label_counts(self, weighted: bool = False) -> np.ndarray:
        """How often training has each label. If `weighted`, a row counts by its weight."""
        counts = np.zeros(len(self.labels))
        found = self.survey.weighted_counts if weighted and self.survey.weighted_counts else self.survey.counts
        for label, count in found.items():
            counts[self.label_id(label, Row((), "the training data", 0))] += count
        return counts

    def class_weights(self) -> np.ndarray:
        """A weight per label, from the `class_weights` key."""
        given = self.spec.class_weights
        if given is None:
            return np.ones(len(self.labels))
        if isinstance(given, str):
            counts = self.label_counts(weighted=True)
            return counts.sum() / (len(counts) * np.where(counts > 0, counts, 1))
        if isinstance(given, dict):
            for label in given.keys() - self.label_ids.keys():
                raise self.error("class_weights", f"{label!r} is no label. {suggest(label, self.labels)}")
            given = [given.get(label, 1.0) for label in self.labels]
        if len(given) != len(self.labels):
            raise self.error("class_weights", f"{len(given)} weights for {len(self.labels)} labels.")
        return np.array(given)

    def with_labels_from(self, earlier: "Task", logits: Tensor, batch: Batch) -> Batch:
        """`batch`, with those of the `survey.inherited` labels that `earlier`'s `logits` predict added to its targets.

        It is for kinds in which a text can have further labels than its row gives.
        """
        return batch

    def is_like(self, other: "Task") -> bool:
        """Whether `other` can be scored on this task's examples."""
        return (self.spec.kind, self.labels) == (other.spec.kind, other.labels)

    # Training

    @property
    def outputs(self) -> int:
        """Logits per row, or per pick."""
        return len(self.labels)

    def outputs_for(self, labels: Sequence[str]) -> list[str]:
        """A name for each output that this task would have with `labels`. Empty if its outputs have no names.

        When the labels change, `init_from` and `keep_tasks` carry over the outputs whose names are still there.
        """
        return list(labels) if self.outputs == len(self.labels) else []

    def head_layers(self, hidden_size: int) -> nn.Module | None:
        """New layers that map hidden states [rows, hidden_size] to [rows, outputs], in place of the family's head.

        Torch's generator is seeded for the call. Only parameters are saved, and rows must not depend on each other.
        To score pairs of picks, give each pick a vector here, and combine two vectors without further weights in
        `loss` and `decode`, as by a dot product. Any pair can then be scored after one pass, from an ONNX graph too.
        """
        return None

    @property
    def output_scale(self) -> tuple[Scale, Scale]:
        """The factor and offset that turn the head's output into the users' units."""
        return 1.0, 0.0

    def scale_per_output(self) -> tuple[Tensor, Tensor]:
        """`output_scale`, as a float64 factor and offset for each output."""
        factor, offset = (torch.as_tensor(each, dtype=torch.float64) for each in self.output_scale)
        return factor.expand(self.outputs), offset.expand(self.outputs)

    def rows_per_example(self, batch: Batch) -> list[int]:
        """How many rows of logits each example has."""
        if self.head == "sequence":
            return [len(example.windows_per_text or example.lengths) for example in batch.examples]
        return [len(example.picks) for example in batch.examples]

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> list[Example]:
        """One example per row. The result is cached, so it must not be random."""

    def augment(self, example: Example, key: tuple[int | str, ...]) -> Example:
        """Change an example each time it is drawn, with `generator_for(*key)`. Its weight must stay."""
        return example

    @abstractmethod
    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The loss **summed** over the batch. Lockstep divides it by the global batch's total weight."""

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        """For each row of `logits`, how far it is from the teacher's. A kind without it cannot have a `teacher`."""
        raise NotImplementedError

    def teacher_input(self, row: Row) -> Row:
        """`row` without its label, in a form for which a teacher gives as many rows of logits as this task does."""
        return row._replace(values=(*row.values[:-1], None))

    # Long inputs, for kinds that give one answer for a text or a pair

    @property
    def truncation(self) -> Truncation:
        """The side that an input over `max_length` loses, or False if it is read whole."""
        if self.spec.truncate is None:
            return "right" if self.spec.release == 2 else False
        return self.spec.truncate

    def windows(self, *texts: list[int]) -> list[Window]:
        """The encoder's inputs for the ids of one text or a pair, for `Example.of_texts`."""
        room = self.max_length - self.tokenizer.special_tokens(len(texts))
        windows = [self.tokenizer.window(*parts) for parts in fitted(texts, room, self.truncation)]
        if self.truncation and sum(map(len, texts)) > room:
            return [windows[0]._replace(cut=True)]
        return windows

    def pool_windows(self, logits: Tensor) -> Tensor:
        """One text's logits [outputs], from those of its several windows [windows, outputs]."""
        return logits.mean(0)

    def pooled(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        """The head's `logits` for whole `examples`, with one row for each text in place of one for each window."""
        if not any(example.windows_per_text for example in examples):
            return logits
        counts = [count for example in examples for count in example.windows_per_text or [1] * len(example.lengths)]
        return torch.stack([self.pool_windows(own) if len(own) > 1 else own[0] for own in logits.split(counts)])

    # Predicting

    @abstractmethod
    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        """For each example, its `prediction` and, if the kind has one, its `score`."""

    def probabilities(self, logits: Tensor) -> Tensor | None:
        """For each example, the probability of each of `labels`. None if the kind has no such thing."""
        return None

    @classmethod
    def is_empty(cls, inputs: Sequence[Any]) -> bool:
        """Whether a row's values for `input_fields` leave nothing to answer. A title with no body is not empty."""
        return all(map(is_empty_text, inputs))

    def empty_result(self) -> dict[str, Any]:
        """What `predict` gives for an empty input."""
        return {"prediction": None, "score": None, "empty": True}

    def readings(self, row: Row) -> list[Row]:
        """The rows that `predict` encodes and decodes for one input."""
        return [row]

    def result(self, row: Row, decoded: list[dict[str, Any]]) -> dict[str, Any]:
        """What `predict` gives for the input `row`, from what `decode` gave for each of its `readings`."""
        return decoded[0]

    def without_low_scores(self, result: dict[str, Any], min_score: float) -> dict[str, Any]:
        """`result` without the entities or labels that score under `min_score`. A kind without it refuses that key."""
        raise NotImplementedError

    def in_role(self, role: str) -> "Task | None":
        """This task, set to read its inputs as "query" or as "passage". None if the kind has no roles."""
        return None

    # Scoring

    @property
    def searches_corpus(self) -> bool:
        """Whether the rows to score also bring the rest of the task's `corpus`, as their `unjudged`."""
        return False

    def metrics(self) -> dict[str, Metric]:
        """New torchmetrics, by name. Each one's `higher_is_better` gives its direction."""
        return {}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Any, ...]:
        """The arguments of each metric's `update`. `logits` are float64, on the CPU."""
        return logits, batch.tensor(batch.target)

    def scores_by_example(self, logits: Tensor, batch: Batch) -> list[dict[str, float]] | None:
        """Each example's own scores, for a kind whose examples cannot be scored one at a time. Otherwise None.

        It needs `loss_over = "batch"`, and gets the whole set. A set's score must be the mean of its examples'.
        """
        return None

    @property
    def higher_is_better(self) -> bool:
        """Of the main metric."""
        return self.metric != "loss" and self.metrics()[self.metric].higher_is_better is not False

    def note_on_scores(self) -> str | None:
        """What a reader of this task's scores must know. It stands below their table."""
        return None

    # Calibration

    def calibrator(self) -> Calibrator | None:
        """A new calibrator for this task's validation rows, or None to leave the task as it was trained."""
        return None

    def wants_calibration(self, shipped_kind: type) -> bool:
        """The `calibrate` option. It is on by default for `shipped_kind` itself, and off for a subclass of it."""
        wanted = self.options.get("calibrate")
        if not isinstance(wanted, bool | None):
            raise self.error("options.calibrate", f"{wanted!r:.60} is neither true nor false.")
        return type(self) is shipped_kind if wanted is None else wanted

    @property
    def needs_vectors(self) -> bool:
        """Whether `decode` reads each example's `vector`."""
        return bool(self.confidence and self.confidence.classes)

    def uncalibrated(self) -> "Task":
        """A copy of this task that predicts as it did in training."""
        task = copy.copy(self)
        task.calibration = Calibration()
        return task

    # The report and the export

    def truth(self, example: Example) -> Any:
        """The prediction that would be right, for the report's list of errors."""
        return None

    def is_wrong(self, example: Example, prediction: Any) -> bool:
        """Whether the report counts `prediction` as a mistake."""
        return self.truth(example) != prediction

    def explainer(self) -> Explainer:
        """How the first example is shown before training, and how the report counts and quotes mistakes."""
        return TagExplainer(self) if self.head == "token" else Explainer(self)

    def export_recipe(self) -> ExportRecipe:
        """What an export for plain `transformers` has in its configuration, tokenizer, files and model card."""
        return default_recipe(self)


def attach_hosts(tasks: Mapping[str, Task]) -> None:
    """Give each of `tasks` that builds on another its `host`."""
    for task in tasks.values():
        if task.builds_on_host and task.spec.joins:
            if task.spec.joins not in tasks:
                raise task.error("joins", f"the model has no task {task.spec.joins!r}.")
            task.build_on(tasks[task.spec.joins])


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """Whole numbers by value, anything else by name."""
    names = sorted(labels)
    whole = all(name.removeprefix("-").isdecimal() and len(name) < 20 for name in names)
    return sorted(names, key=int) if whole else names


def kind_of(name: str, spec: TaskSpec) -> type[Task]:
    kind = resolve(spec.kind, KINDS, f"tasks.{name}.kind")
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise InputError(f"tasks.{name}.kind: {spec.kind!r} is not a subclass of lockstep.tasks.base.Task.")
    if len(spec.text_columns) > (kind.max_texts or math.inf):
        raise InputError(f"tasks.{name}.text: the kind {spec.kind} reads at most {kind.max_texts} columns.")
    if spec.truncate and not kind.can_truncate:
        raise InputError(f"tasks.{name}.truncate: the kind {spec.kind} cannot cut its inputs so. Remove the key.")
    for key in kind.unused_keys:
        if getattr(spec, key) != TaskSpec.model_fields[key].default:
            raise InputError(f"tasks.{name}.{key}: the kind {spec.kind} does not use it. Remove the key.")
    for key, used, methods in (
        ("weight", spec.weight is not None, {"loss", "encode"}),
        ("label_smoothing", spec.label_smoothing > 0, {"loss"}),
    ):
        # The nearest class that lists the keys, or that replaces a method which has to apply this one.
        nearest = next(vars(base) for base in kind.__mro__ if vars(base).keys() & {"loss_keys", *methods})
        if used and key not in nearest.get("loss_keys", ()):
            raise InputError(
                f"tasks.{name}.{key}: the kind {spec.kind} does not apply it. "
                "Remove the key. A kind of your own that applies it must list it in `loss_keys`."
            )
    return kind
