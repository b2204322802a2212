"""Heads turn the encoder's hidden states into a task's logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from lockstep.model.dropout import KeyedDropout
from lockstep.model.encoder import Encoder
from lockstep.model.masks import Masks, token_seeds
from lockstep.model.outputs import trains_bias
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.batch import TEXT_HEADS, Batch

AUTO_CLASSES = {
    "sequence": ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"),
    "token": ("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"),
    "span": ("AutoModelForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING_MAPPING"),
    "masked_lm": ("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"),
}
POOLINGS_OF_ALL_TOKENS = ("mean", "max", "late")
INIT_STD = 0.02
LEARNT = "learnt_"  # in a head's `model`, it starts the name of each of the kind's `new_parameters`


class HeadOutput(NamedTuple):
    """A row of logits for each window or pick. If they were asked for, also the vectors that a sequence head read."""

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
        """A sequence head's vector for each window, from the `hidden` states at the places that `reads(batch)` gave."""
        if self.pooling not in POOLINGS_OF_ALL_TOKENS:
            return hidden
        pool = torch.amax if self.pooling == "max" else torch.mean
        return torch.stack([pool(window, 0) for window in hidden.split(batch.lengths.tolist())])

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The logits, from the `hidden` states at the places that `reads(batch)` gave."""
        if self.pooling == "late":  # EuroBERT averages the tokens' logits, and its head has no dropout
            return torch.stack([window.mean(0) for window in self.logits(hidden).split(batch.lengths.tolist())])
        if self.kind == "sequence":
            hidden = self.pool(hidden, batch)
        masks = None
        if self.training:
            rows = batch.starts if self.kind == "sequence" else batch.picks
            masks = Masks(batch.tensor(token_seeds(batch, f"head {self.task_name}")[rows]))
        with KeyedDropout(masks):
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
