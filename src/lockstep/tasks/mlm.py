"""Masked language modelling. Long texts run in windows, and the head sees masked positions only."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from lockstep.doc import Doc
from lockstep.readers.base import TextReader
from lockstep.seeds import generator_for
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.labels import Doubt

if TYPE_CHECKING:
    from torchmetrics import Metric

SCORED_ROWS = 64


class MaskedLM(Task):
    """The number of masks follows from an example's length, so every rank knows a step's total."""

    head = "masked_lm"
    targets_per = "pick"
    reader = TextReader
    loss_keys = ("weight", "label_smoothing")
    scores_on_device = True  # each mask has a logit for every token of the vocabulary

    class Options(Task.Options):
        mask_share: float = Field(0.15, gt=0, le=1)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.mask_id = self.tokenizer.pretrained.mask_token_id
        self.special = set(self.tokenizer.pretrained.all_special_ids)
        self.vocabulary = len(self.tokenizer.pretrained)
        if self.mask_id is None:
            raise self.error("kind", "mlm needs a mask token, which this encoder's tokenizer lacks.")

    def doubts(self) -> list[Doubt]:
        if len(self.spec.text_columns) == 1:
            return []
        finding = f"mlm would read only the first of the columns {self.spec.text}. Set tasks.{self.name}.text to one."
        return [Doubt("columns", finding, grave=True)]

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        room = self.max_length - self.tokenizer.special_tokens(1)
        examples = []
        for doc, ids in zip(docs, self.tokenizer.pieces([doc.texts[0] for doc in docs]), strict=True):
            predicting = not doc.meta.labelled  # then the picks are the text's own mask tokens
            windows = []
            for start in range(0, max(1, len(ids)), room):
                part = ids[start : start + room]
                wanted = [token == self.mask_id if predicting else token not in self.special for token in part]
                windows.append(self.tokenizer.window(part, picks=np.flatnonzero(wanted).tolist()))
            maskable = sum(len(window.picks) for window in windows)
            masks = 0 if predicting or not maskable else max(1, round(self.options.mask_share * maskable))
            examples.append(Example.of(windows, weight=masks))
        return examples

    def augment(self, example: Example, key: tuple[int | str, ...]) -> Example:
        row_weight = example.doc.meta.weight
        if not row_weight:
            return replace(example, picks=[])
        if not example.weight:
            return example
        generator = generator_for(*key)
        picks = np.sort(generator.choice(example.picks, round(example.weight / row_weight), replace=False))
        ids = np.array(example.ids)
        target, fate = ids[picks], generator.random(len(picks))
        random = generator.integers(self.vocabulary, size=len(picks))
        ids[picks] = np.select([fate < 0.8, fate < 0.9], [self.mask_id, random], default=target)
        return replace(example, ids=ids, picks=picks, target=target)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return batch.weighted_sum(_losses(logits, batch, self.spec.label_smoothing), batch.picks_per_example)

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        scores, tokens = (part.split(batch.picks_per_example) for part in logits.softmax(-1).max(-1))
        spell = self.tokenizer.pretrained.decode
        return [
            Doc(labels=[spell([token]).strip() for token in row.tolist()], scores=score.tolist())
            for row, score in zip(tokens, scores, strict=True)
        ]

    def metrics(self) -> dict[str, "Metric"]:
        from lockstep.tasks.scores import Perplexity

        return {"perplexity": Perplexity(Tensor.tolist)}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[Sequence[Tensor]]:
        return (_losses(logits, batch).cpu().double().split(batch.picks_per_example),)


def _losses(logits: Tensor, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
    """Each mask's loss."""
    target = batch.tensor(batch.target, torch.long)
    if logits.requires_grad:
        return cross_entropy(logits, target, reduction="none", label_smoothing=label_smoothing)
    # A few rows at a time make no second copy of all the logits. In float32, `cross_entropy` loses two more digits.
    totals = torch.cat([rows.logsumexp(1) for rows in logits.split(SCORED_ROWS)])
    wanted = logits.gather(1, target.clamp(min=0)[:, None])[:, 0]
    wanted = wanted.lerp(logits.mean(1), label_smoothing) if label_smoothing else wanted
    return (totals - wanted).where(target >= 0, 0)
