"""Heads turn the encoder's hidden states into a task's logits.

First comes what a kind may say about its head, beyond `Task.head` and `Task.outputs`. A head is then the family's own,
the kind's layers, or the user's module from the task key `head: {_target_: my.Head, other: arguments}`.
"""

import copy
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from lockstep.errors import InputError
from lockstep.internals import is_batch_norm
from lockstep.model import packing
from lockstep.model.dropout import KeyedDropout, Masks, RowMasks, replace_dropout
from lockstep.model.encoder import Encoder
from lockstep.registry import resolve
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.batch import TEXT_HEADS, Batch, Segments

AUTO_CLASSES = {
    "sequence": ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"),
    "token": ("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"),
    "span": ("AutoModelForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING_MAPPING"),
    "masked_lm": ("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"),
}
POOLINGS_OF_ALL_TOKENS = ("mean", "max", "late")
INIT_STD = 0.02
LEARNT = "learnt_"  # in a head's `model`, it starts the name of each of the kind's `new_parameters`
SIZES = ("hidden_size", "outputs")  # the arguments that Lockstep gives to a user's head
TRIAL_ROWS = 5


@runtime_checkable
class HasLayers(Protocol):
    def head_layers(self, hidden_size: int) -> nn.Module:
        """New layers that map hidden states [rows, hidden_size] to [rows, outputs], in place of the family's head.

        Torch's generator is seeded for the call. Only parameters are saved, and rows must not depend on each other.
        To score pairs of picks, give each pick a vector here, and combine two vectors without further weights in
        `loss` and `decode`, as by a dot product. Any pair can then be scored after one pass, from an ONNX graph too.
        """


@runtime_checkable
class NamesOutputs(Protocol):
    def outputs_for(self, labels: Sequence[str]) -> list[str]:
        """A name for each output that this task would have with `labels`."""


@runtime_checkable
class ScalesOutputs(Protocol):
    @property
    def output_scale(self) -> tuple[Any, Any]:
        """The factor and the offset that turn the head's output into the users' units. Each may be one per output."""


def output_names(task: Task, labels: Sequence[str]) -> list[str]:
    """When the labels change, `init_from` and `keep_tasks` carry over the outputs whose names are still there.

    It is empty if the task's outputs have no names.
    """
    if isinstance(task, NamesOutputs):
        return task.outputs_for(labels)
    return list(labels) if task.outputs == len(task.labels) else []


def output_scale(task: Task) -> tuple[Tensor, Tensor]:
    """A float64 factor and offset for each output."""
    scale = task.output_scale if isinstance(task, ScalesOutputs) else (1.0, 0.0)
    factor, offset = (torch.as_tensor(each, dtype=torch.float64).expand(task.outputs) for each in scale)
    return factor, offset


def problem_type(task: Task) -> str | None:
    """What `transformers` calls the task, such as "regression", if it has a name for it."""
    return getattr(task, "problem_type", None)


def trains_bias(task: Task) -> bool:
    """A kind sets it to false if adding one number to all logits leaves its loss as it is."""
    return getattr(task, "trains_bias", True)


class HeadOutput(NamedTuple):
    """A row of logits for each window or pick. If they were asked for, also the vectors that the head read."""

    logits: Tensor
    vectors: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "HeadOutput":
        return HeadOutput(function(self.logits), None if self.vectors is None else function(self.vectors))


@dataclass
class _Output(BaseModelOutputWithPoolingAndCrossAttentions):
    mems: None = None  # XLNet's classes read it


class _PassThrough(nn.Module):
    """Takes the encoder's place: it passes hidden states on, and keeps the pooler if the head reads it."""

    def __init__(self, base: nn.Module, pooled: bool) -> None:
        super().__init__()
        self.pooler = getattr(base, "pooler", None) if pooled else None

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> _Output:
        pooled: Any = None
        if isinstance(self.pooler, nn.Linear):  # ALBERT's has no module around it
            pooled = self.pooler(inputs_embeds[:, 0]).tanh()
        elif self.pooler is not None:
            pooled = self.pooler(inputs_embeds)
        return _Output(last_hidden_state=inputs_embeds, pooler_output=pooled)


def reads_last_token(model: nn.Module) -> bool:
    """Whether `model` is the classifier of a decoder's family. It reads the last token even if attention is two-way."""
    return hasattr(model, "score") and type(model).__name__.endswith("ForSequenceClassification")


class Head(nn.Module):
    """Chooses and pools the hidden states that a task needs. A subclass builds `model`, which makes them logits."""

    model: Any
    own: list[str]  # the parameters of `model` that the encoder does not share
    new: set[str]  # those of them that are not pretrained
    may_call_dropout = True  # whether `model` may have dropout outside Lockstep's own `Dropout` modules

    def __init__(self, task: Task, encoder: Encoder) -> None:
        super().__init__()
        self.task_name, config = task.name, encoder.pretrained.config
        self.kind = "sequence" if task.head in TEXT_HEADS else task.head
        own_pooling = getattr(config, "classifier_pooling", None) or getattr(config, "summary_type", "first")
        if own_pooling == "late":  # only the family's own head has it
            own_pooling = "first"
        self.causal = encoder.causal
        self.pooling = "last" if self.causal else own_pooling  # in a decoder, only the last token has seen all others

    def add_learnt(self, values: Mapping[str, Tensor]) -> None:
        """Hold the `new_parameters` of the task's kind."""
        for name, value in values.items():
            self.model.register_parameter(LEARNT + name, nn.Parameter(value.detach().to(torch.float32, copy=True)))
            self.own.append(LEARNT + name)
            self.new.add(LEARNT + name)

    @property
    def learnt(self) -> dict[str, Tensor]:
        """What `add_learnt` added, by the kind's own names."""
        return {name.removeprefix(LEARNT): getattr(self.model, name) for name in self.own if name.startswith(LEARNT)}

    def output_names(self) -> tuple[str, str]:
        """The weight and bias of the last linear layer."""
        layer = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)][-1]
        return f"{layer}.weight", f"{layer}.bias"

    def reads(self, batch: Batch) -> np.ndarray:
        """The places in `batch.ids` whose hidden states this head needs."""
        if self.kind != "sequence":
            return batch.picks
        if self.pooling in POOLINGS_OF_ALL_TOKENS:
            return np.arange(len(batch.ids))
        return batch.starts + batch.lengths - 1 if self.pooling == "last" else batch.starts

    def pool(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The vector of each window or pick, from the `hidden` states at the places that `reads(batch)` gave."""
        if self.kind != "sequence" or self.pooling not in POOLINGS_OF_ALL_TOKENS:
            return hidden
        windows = Segments(batch.lengths, batch)
        return windows.max(hidden) if self.pooling == "max" else windows.mean(hidden)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The logits, from the `hidden` states at the places that `reads(batch)` gave."""
        if self.pooling == "late":  # EuroBERT averages the tokens' logits, and its head has no dropout
            return Segments(batch.lengths, batch).mean(self.logits(hidden))
        hidden, masks = self.pool(hidden, batch), None
        if self.training:
            rows = batch.starts if self.kind == "sequence" else batch.picks
            masks = RowMasks(batch, f"head {self.task_name}", rows)
        with KeyedDropout(masks, functions=self.may_call_dropout):
            return self.logits(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """Map [rows, hidden size] to [rows, outputs]. A row is a window for sequence heads, else a pick."""
        return self.model(hidden)


class KindHead(Head):
    """The `layers` that the task's kind has built in its `head_layers`."""

    def __init__(self, task: Task, encoder: Encoder, layers: nn.Module) -> None:
        super().__init__(task, encoder)
        self.model = layers
        self.own = [name for name, _ in layers.named_parameters()]
        self.new = set(self.own)
        config = encoder.pretrained.config  # `model.dropout` sets the first key by default, and a number the second
        _set_dropout(layers, getattr(config, "head_dropout", getattr(config, "classifier_dropout", None)))


def _set_dropout(model: nn.Module, p: float | None) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout) and p is not None:
            module.p = p


class FamilyHead(Head):
    """The default head: the family's own `AutoModelFor…` class with the encoder taken out.

    So it has that class's layers under that class's names, and exports with the same logits.
    """

    def __init__(self, task: Task, encoder: Encoder, seed: int) -> None:
        super().__init__(task, encoder)
        config = encoder.pretrained.config
        if type(config) not in getattr(transformers, AUTO_CLASSES[task.head][1]):
            raise task.error("kind", f"the {config.model_type} family has no {task.head.replace('_', ' ')} head.")
        outputs = {} if task.head == "masked_lm" else {"num_labels": task.outputs, "problem_type": None}
        self.auto_class = getattr(transformers, AUTO_CLASSES[task.head][0])
        # Its encoder is thrown away, so one layer of it is enough.
        self.model, missing = encoder.pretrained.build(self.auto_class, num_hidden_layers=1, **outputs)
        setattr(self.model, self.model.base_model_prefix, _PassThrough(self.model.base_model, task.head == "sequence"))
        if task.head == "sequence" and reads_last_token(self.model):
            self.pooling = "last"
        elif task.head == "sequence" and getattr(config, "classifier_pooling", None) == "late":
            self.pooling = "late"
        if task.head != "masked_lm":  # a fine-tuned encoder's output layer may be for other labels
            missing |= set(self.output_names())
        elif getattr(config, "tie_word_embeddings", True):
            self.model.get_output_embeddings().weight = encoder.model.get_input_embeddings().weight
        _set_dropout(self.model, getattr(config, "head_dropout", None))
        replace_dropout(self.model)
        self.may_call_dropout = config.model_type not in packing.FAMILIES
        shared = set(map(id, encoder.parameters()))
        self.own = [name for name, weight in self.model.named_parameters() if id(weight) not in shared]
        self.new = missing & set(self.own)
        # Such a bias has no gradient, and Adam would move it by the rounding errors.
        if not trains_bias(task) and (bias := self.output_names()[1]) in self.own:
            self.model.get_parameter(bias).requires_grad_(False)
        for name in self.new:
            if (weight := self.model.get_parameter(name)).dim() > 1:
                generator = torch.Generator().manual_seed(seed_for(seed, "head", task.name, name))
                nn.init.normal_(weight, std=INIT_STD, generator=generator)

    def logits(self, hidden: Tensor) -> Tensor:
        # Each hidden state goes through as a sequence of one token.
        mask = torch.ones_like(hidden[:, :1])
        # Without ids, a decoder's class warns that it sees no padding.
        ids = {"input_ids": mask.long()} if self.causal or reads_last_token(self.model) else {}
        output = self.model(inputs_embeds=hidden[:, None], attention_mask=mask, **ids)
        if self.kind == "span":
            return torch.cat([output.start_logits, output.end_logits], dim=1)
        return output.logits.flatten(1)


class CustomHead(Head):
    """Wraps a module that maps hidden states [n, hidden_size] to logits [n, outputs].

    `_target_` names an `nn.Module` class, or a function that returns a module. It is called with
    `hidden_size`, `outputs` and the other keys, while torch's generator is seeded by `seed` and the
    task's name. A short trial then refuses a module that depends on the layout or cannot be saved.
    """

    def __init__(self, task: Task, encoder: Encoder, seed: int) -> None:
        super().__init__(task, encoder)
        config, arguments = encoder.pretrained.config, dict(task.spec.head or {})
        self.target = arguments.pop("_target_", None)
        self.hidden_size = config.hidden_size
        self.outputs = config.vocab_size if task.head == "masked_lm" else task.outputs
        build = partial(self._build, self._resolve(arguments), arguments)
        key = seed_for(seed, "head", task.name)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            self.model = build(key)
            self._check_state(again=build(key), reseeded=build(key + 1))
            self._check_rows(self.model)
            self._check_rows(build(key).train())
        self.own = [name for name, _ in self.model.named_parameters()]
        self.new = set(self.own)

    def _error(self, message: str) -> InputError:
        return InputError(f"tasks.{self.task_name}.head: {self.target} {message}")

    def _resolve(self, arguments: dict[str, Any]) -> Callable[..., Any]:
        key = f"tasks.{self.task_name}.head"
        if not isinstance(self.target, str) or not {".", ":"} & set(self.target):
            raise InputError(f"{key}._target_: give the head's import path, such as my_heads.Mlp.")
        for name, value in arguments.items():
            if name in SIZES:
                raise InputError(f"{key}.{name}: Lockstep sets this argument itself. Remove it.")
            try:
                json.dumps(value)
            except TypeError:
                raise InputError(f"{key}.{name}: only numbers, text, lists and mappings can be saved.") from None
        found = resolve(self.target, {}, f"{key}._target_")
        # A saved model names its head too, so it must not be able to call just any function or class.
        builds = inspect.isfunction(found) or (inspect.isclass(found) and issubclass(found, nn.Module))
        if not (builds and set(SIZES) <= set(inspect.signature(found).parameters)):
            raise self._error("is neither an nn.Module class nor a function that takes `hidden_size` and `outputs`.")
        return found

    def _build(self, factory: Callable[..., Any], arguments: dict[str, Any], seed: int) -> nn.Module:
        torch.default_generator.manual_seed(seed)
        arguments = {"hidden_size": self.hidden_size, "outputs": self.outputs} | arguments
        try:
            model = factory(**json.loads(json.dumps(arguments)))  # as a saved model will give them
        except Exception as error:  # the user's code may raise anything
            given = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            raise self._error(f"cannot be built with {given}: {error}") from None
        if not isinstance(model, nn.Module):
            raise self._error(f"returned a {type(model).__name__}, not an nn.Module.")
        for name, module in model.named_modules():
            if is_batch_norm(module):
                raise self._error(f"has a BatchNorm ({name}), whose result depends on the layout. Use LayerNorm.")
        self._run(model.eval())  # lazy layers get their weights here
        return model

    def _run(self, model: nn.Module, rows: slice = slice(None)) -> Tensor:
        """The logits for these `rows` of a fixed trial input, with keyed dropout."""
        generator = torch.Generator().manual_seed(0)
        hidden = torch.randn(TRIAL_ROWS, self.hidden_size, generator=generator)[rows]
        seeds = torch.randint(2**62, [TRIAL_ROWS], generator=generator)[rows]
        try:
            with KeyedDropout(Masks(seeds) if model.training else None):
                logits = model(hidden)
        except Exception as error:
            raise self._error(f"fails on hidden states of shape {list(hidden.shape)}: {error}") from None
        got = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        if got != (wanted := [len(hidden), self.outputs]):
            raise self._error(f"must map {list(hidden.shape)} to logits of shape {wanted}, and returned {got}.")
        return logits

    def _check_state(self, again: nn.Module, reseeded: nn.Module) -> None:
        """Only parameters are saved, so they must decide the result. The arguments are two more builds."""
        weights = dict(self.model.named_parameters())
        for name, weight in again.named_parameters():
            if not torch.equal(weight, weights[name]):
                raise self._error(f"starts {name} differently each time. Draw it with torch's default generator.")
        buffers = copy.deepcopy(dict(again.named_buffers()))
        self._run(again.train())
        for name, buffer in again.named_buffers():
            if name not in buffers or not torch.equal(buffer, buffers[name]):
                raise self._error(f"changes its buffer {name} as it runs, and only parameters are saved.")
        reseeded.load_state_dict(weights, strict=False)
        if not _close(self._run(reseeded), self._run(self.model)):
            raise self._error(
                "gives other logits when it is built again with the same parameters, and only parameters are saved. "
                "Make its random tensors parameters, and draw nothing in evaluation mode."
            )

    def _check_rows(self, model: nn.Module) -> None:
        """A micro-batch may hold any of the rows, and none at all if no token is picked."""
        cuts = [slice(1), slice(1, None)] if self.kind == "sequence" else [slice(0), slice(1), slice(1, None)]
        state = torch.get_rng_state()
        parts = [self._run(model, rows) for rows in cuts]
        if not torch.equal(torch.get_rng_state(), state):
            raise self._error(
                "draws random numbers that would depend on the layout. "
                "Only nn.Dropout and F.dropout, on tensors whose first dimension is the rows, are keyed by example."
            )
        if not _close(torch.cat(parts), self._run(model)):
            raise self._error("lets one row's logits depend on other rows, so its result would depend on the layout.")


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4)
