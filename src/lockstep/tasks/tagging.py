"""One tag per word, read from the word's first piece. Long sentences run in windows."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

from lockstep.errors import InputError
from lockstep.readers.rows import Field, Row, Shape
from lockstep.tasks.base import Survey, Task
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tag_paths import allowed_moves, best_path, may_follow
from lockstep.tasks.tag_scores import TagAccuracy, TagF1

UNSEEN = -100  # a tag that training never had: no loss, and scored as missed
OPENS_INSIDE = "opens an entity with I-"
NOISE = 0.01  # share of entities that may do so by mistake


class Tagging(Task):
    head = "token"
    targets_per = "pick"
    label_shape = Shape.TAGS
    default_options: ClassVar = {"constrained": True}
    loss_keys = ("weight", "label_smoothing")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.weights = self.class_weights()
        self.entities = all(re.fullmatch(r"O|[BIES](-.+)?", tag) for tag in self.labels)
        # Files in which entities may open with I- (the older IOB1 scheme) have no rule to keep.
        opened = sum(count for tag, count in self.survey.counts.items() if tag[:1] in ("B", "S"))
        strict = self.entities and self.survey.traits.get(OPENS_INSIDE, 0) <= NOISE * opened
        self.moves = allowed_moves(self.labels) if strict and self.options["constrained"] else None
        self.metric = self.spec.metric or ("f1" if self.entities else "accuracy")

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        if len(spec.text_columns) > 1:
            raise InputError(f"text: {spec.text} names two columns, and tagging reads one.")
        return [Field("text", Shape.WORDS, spec.text_columns[0])]

    @classmethod
    def traits_of(cls, label: Any) -> Iterable[str]:
        return [] if all(map(may_follow, ["O", *label], label)) else [OPENS_INSIDE]

    def check_labels(self, found: Survey) -> list[str]:
        if found is self.survey:
            return super().check_labels(found)
        return [
            f"{found.first_seen[tag]}: the tag {tag!r} is not in the training data, so it counts as missed."
            for tag in found.counts
            if not self.knows(tag)
        ]

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        words = list({word for row in rows for word in row.values[0]})
        # The space makes byte-level tokenizers treat each word as they would inside a sentence.
        pieces = dict(zip(words, self.tokenizer.pieces([f" {word}" for word in words]), strict=True))
        examples = []
        for row in rows:
            tags = row.values[1] or []
            target = [self.label_id(tag, row) if self.knows(tag) else UNSEEN for tag in tags]
            names = [tag if i == UNSEEN else self.labels[i] for tag, i in zip(tags, target, strict=True)]
            weight = float(sum(self.weights[tag] for tag in target if tag != UNSEEN))
            windows = self._windows([pieces[word] for word in row.values[0]])
            note = json.dumps(names) * (UNSEEN in target)
            examples.append(Example.of(windows, target, weight, note=note).weighted(row.weight))
        return examples

    def _windows(self, words: list[list[int]]) -> list[Window]:
        room = self.max_length - self.tokenizer.special_tokens(1)
        windows: list[Window] = []
        ids: list[int] = []
        picks: list[int] = []
        for pieces in words:
            pieces = pieces[:room] or [self.tokenizer.pretrained.unk_token_id]
            if len(ids) + len(pieces) > room:
                windows.append(self.tokenizer.window(ids, picks=picks))
                ids, picks = [], []
            picks.append(len(ids))
            ids += pieces
        return [*windows, self.tokenizer.window(ids, picks=picks)]

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        target, weights = batch.tensor(batch.target, torch.long), batch.tensor(self.weights, logits.dtype)
        smoothing = self.spec.label_smoothing
        losses = cross_entropy(
            logits, target, weights, ignore_index=UNSEEN, reduction="none", label_smoothing=smoothing
        )
        return batch.weighted_sum(losses, batch.picks_per_example)

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        results = []
        for sentence in logits.log_softmax(-1).split(batch.picks_per_example):
            path = best_path(sentence.numpy(), self.moves)
            scores = sentence[range(len(path)), path].exp().tolist()
            results.append({"prediction": [self.labels[tag] for tag in path], "score": scores})
        return results

    def metrics(self) -> dict[str, Metric]:
        return {"f1": TagF1(self.labels, self.entities), "accuracy": TagAccuracy()}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[list[str]], list[list[str]]]:
        predicted = [decoded["prediction"] for decoded in self.decode(logits, batch)]
        return predicted, [self.truth(example) for example in batch.examples]

    def truth(self, example: Example) -> list[str]:
        return json.loads(example.note) if example.note else [self.labels[int(tag)] for tag in example.target]
