"""One tag per word, read from the word's first piece. Long sentences run in windows."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

from lockstep.errors import InputError
from lockstep.readers.rows import Field, Row, Shape, Tags, Words
from lockstep.readers.words import WORD, split_at_spaces, split_words
from lockstep.tasks.base import Survey, Task
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.classification import softened_divergence
from lockstep.tasks.explainer import Explainer, Item, Quote, TagExplainer, highlighted
from lockstep.tasks.export_recipe import ExportRecipe, pipeline_usage
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tagging.offsets import described, entity_ranges, joined_by_spaces, split_off_punctuation
from lockstep.tasks.tagging.schemes import (
    allowed_moves,
    best_path,
    entities,
    mark_entities,
    may_follow,
    may_precede,
    role_and_type,
)
from lockstep.tasks.tagging.scores import TagAccuracy, TagF1

UNSEEN = -100  # a tag that training never had: no loss, and scored as missed
OPENS_INSIDE = "opens an entity with I-"
MARKS_END, LEAVES_OPEN = "ends an entity with E- or S-", "ends an entity with B- or I-"
SPANS = "has character spans"
NOISE = 0.01  # share of entities that may break a rule by mistake
MOVES_FILE = "tag_moves.npy"  # in an export


class Tagging(Task):
    head = "token"
    targets_per = "pick"
    label_shape = Shape.TAGS
    default_options: ClassVar = {"constrained": True}
    loss_keys = ("weight", "label_smoothing")
    result_keys = ("prediction", "score", "offsets", "entities")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.raw_text and self.spec.labels and "O" not in self.spec.labels:  # they name the spans' types
            self.labels = ["O", *(f"{role}-{name}" for name in self.labels for role in "BI")]
            self.label_ids = {tag: index for index, tag in enumerate(self.labels)}
        self.weights = self.class_weights()
        self.entities = mark_entities({tag: self.survey.counts.get(tag, 0) for tag in self.labels}) or self.raw_text
        self.moves = self._moves() if self.entities and self.options["constrained"] else None
        self.metric = self.spec.metric or ("f1" if self.entities else "accuracy")

    @property
    def raw_text(self) -> bool:
        """Whether training had character spans, so that a text is cut by `split_words` and not at white space."""
        return SPANS in self.survey.traits

    def _moves(self) -> np.ndarray | None:
        """The moves between tags, under those rules that the training data keeps."""
        traits = self.survey.traits
        rules: list[Callable[[str, str], bool]] = []
        opened = sum(count for tag, count in self.survey.counts.items() if role_and_type(tag)[0] in "BS")
        if traits.get(OPENS_INSIDE, 0) <= NOISE * opened:
            rules.append(may_follow)
        if MARKS_END in traits and traits.get(LEAVES_OPEN, 0) <= NOISE * traits[MARKS_END]:
            rules.append(may_precede)
        return allowed_moves(self.labels, rules) if rules else None

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        if len(spec.text_columns) > 1:
            raise InputError(f"text: {spec.text} names two columns, and tagging reads one.")
        return [Field("text", Shape.WORDS, spec.text_columns[0])]

    @classmethod
    def traits_of(cls, label: Any) -> Iterable[str]:
        traits = {
            OPENS_INSIDE: not all(map(may_follow, ["O", *label], label)),
            LEAVES_OPEN: not all(map(may_precede, label, [*label[1:], "O"])),
            MARKS_END: any(role_and_type(tag)[0] in "ES" for tag in label),
            SPANS: isinstance(label, Tags),
        }
        return [trait for trait, found in traits.items() if found]

    def check_labels(self, found: Survey) -> list[str]:
        if found is self.survey:
            return super().check_labels(found)
        return [
            f"{found.first_seen[tag]}: the tag {tag!r} is not in the training data, so it counts as missed."
            for tag in found.counts
            if not self.knows(tag)
        ]

    def words_of(self, text: str) -> Words:
        """Cut a text into words with their character offsets, as the training data was cut."""
        return split_words(text) if self.raw_text else split_at_spaces(text)

    def _words_in(self, row: Row) -> list[str]:
        """Labelled words stay as the reader cut them, to match their tags."""
        words, tags = row.values[:2]
        return self.words_of(words.text) if isinstance(words, Words) and tags is None else words

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        sentences = [self._words_in(row) for row in rows]
        distinct = list({word for words in sentences for word in words})
        # The space makes byte-level tokenizers treat each word as they would inside a sentence.
        pieces = dict(zip(distinct, self.tokenizer.pieces([f" {word}" for word in distinct]), strict=True))
        return [self._encode_row(row, words, pieces) for row, words in zip(rows, sentences, strict=True)]

    def _encode_row(self, row: Row, words: list[str], pieces: dict[str, list[int]]) -> Example:
        tags = [] if row.values[1] is None else row.values[1]
        target = [self.label_id(tag, row) if self.knows(tag) else UNSEEN for tag in tags]
        weight = float(sum(self.weights[tag] for tag in target if tag != UNSEEN))
        windows = self._windows([pieces[word] for word in words])
        return Example.of(windows, target, weight, note=self._note_for(words, tags, target)).weighted(row.weight)

    def _note_for(self, words: list[str], tags: list[str], target: list[int]) -> str:
        note: dict[str, Any] = {}
        if UNSEEN in target:
            note["tags"] = [tag if i == UNSEEN else self.labels[i] for tag, i in zip(tags, target, strict=True)]
        if isinstance(words, Words) and (self.raw_text or isinstance(tags, Tags)):
            note["offsets"] = words.offsets
        if isinstance(tags, Tags):
            note["spans"] = tags.spans
        return json.dumps(note) if note else ""

    def _windows(self, words: list[list[int]]) -> list[Window]:
        room = self.max_length - self.tokenizer.special_tokens(1)
        windows: list[Window] = []
        ids: list[int] = []
        picks: list[int] = []
        for pieces in words:
            pieces = pieces[:room] or [self.tokenizer.unknown]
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

    def distillation_losses(self, logits: Tensor, teacher: Tensor, batch: Batch) -> Tensor:
        return softened_divergence(logits, teacher, self.spec.teacher_temperature)

    def teacher_input(self, row: Row) -> Row:
        """A raw text is cut into this task's words, which the teacher must not cut again in its own way."""
        return row._replace(values=(list(self._words_in(row)), *row.values[1:-1], None))

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        results = []
        for example, sentence in zip(
            batch.examples, logits.log_softmax(-1).split(batch.picks_per_example), strict=True
        ):
            path = best_path(sentence.numpy(), self.moves)
            scores = sentence[range(len(path)), path].exp().tolist()
            result = {"prediction": [self.labels[tag] for tag in path], "score": scores}
            results.append(result | {key: value for key, value in _note(example).items() if key == "offsets"})
        return results

    def readings(self, row: Row) -> list[Row]:
        """A task that learnt from tokenised text reads raw text twice.

        It is cut at white space for the `prediction`, and at punctuation too for the `entities`. Both readings are
        mostly the same tokens, and then share a pass of the encoder.
        """
        if self.raw_text or not isinstance(row.values[0], Words):
            return [row]
        return [row, row._replace(values=(list(self._entity_words(row)), *row.values[1:]))]

    def _entity_words(self, row: Row) -> Words:
        """The words of an input's last reading, with their offsets."""
        words = row.values[0]
        if not isinstance(words, Words):
            return joined_by_spaces(words)
        return split_words(words.text) if self.raw_text else split_off_punctuation(words.text)

    def result(self, row: Row, decoded: list[dict[str, Any]]) -> dict[str, Any]:
        """Adds `entities`, with their character offsets. Where tags are classes of words, each word is one."""
        result, words = decoded[0], self._entity_words(row)
        tags, scores = decoded[-1].get("prediction"), decoded[-1].get("score")
        # A subclass's `decode` may give no tag and score for each word.
        if isinstance(tags, list) and isinstance(scores, list) and len(tags) == len(scores) == len(words):
            if self.entities:
                ranges = entity_ranges(words, tags, trim=not self.raw_text)
            else:
                ranges = [(tag, at, at) for at, tag in enumerate(tags)]
            result.setdefault("entities", described(words, ranges, scores))
        return result

    def metrics(self) -> dict[str, Metric]:
        return {"f1": TagF1(self.labels, self.entities), "accuracy": TagAccuracy()}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[list[str]], list[list[str]]]:
        predicted, true = [], []
        for example, decoded in zip(batch.examples, self.decode(logits, batch), strict=True):
            found, wanted, note = decoded["prediction"], self.truth(example), _note(example)
            if "spans" in note:
                at = note["offsets"]
                found = Tags(found, ((at[first][0], at[last][1], kind) for kind, first, last in entities(found)))
                wanted = Tags(wanted, map(tuple, note["spans"]))
            predicted.append(found)
            true.append(wanted)
        return predicted, true

    def truth(self, example: Example) -> list[str]:
        return _note(example).get("tags") or [self.labels[int(tag)] for tag in example.target]

    def is_wrong(self, example: Example, prediction: Any) -> bool:
        if self.entities:
            return entities(self.truth(example)) != entities(prediction)
        return super().is_wrong(example, prediction)

    def explainer(self) -> Explainer:
        return EntityExplainer(self) if self.entities else TagExplainer(self)

    def export_recipe(self) -> ExportRecipe:
        recipe = super().export_recipe()
        recipe.prefix_space = True  # as `encode` does
        if self.moves is not None:
            recipe.files[MOVES_FILE] = self.moves
        if self.tokenizer.pretrained.is_fast:
            # The pipeline joins words into entities only by the prefixes `B-` and `I-`, or by runs of one tag.
            joins = all(
                tag == "O" or tag[:2] in ("B-", "I-") or role_and_type(tag) == ("I", tag) for tag in self.labels
            )
            options = ['aggregation_strategy="first"'] if self.entities and joins else []
            recipe.usage = pipeline_usage(recipe.pipeline, "stride=0", *options)
        templates = Environment(loader=PackageLoader(__package__, "."), undefined=StrictUndefined, trim_blocks=True)
        room = self.max_length - self.tokenizer.special_tokens(1)
        notes = templates.get_template("card.md.jinja")
        recipe.notes = notes.render(task=self, room=room, word_pattern=WORD, moves_file=MOVES_FILE)
        return recipe


class EntityExplainer(TagExplainer):
    """Counts and marks whole entities, and not words."""

    task: Tagging
    unit = "entity type"

    def items(self, truth: Any, prediction: Any, example: Example, logits: Tensor) -> tuple[set[Item], set[Item]]:
        if self.task.raw_text:  # scores count characters, which the tags only approximate
            (prediction,), (truth,) = self.task.metric_inputs(logits, Batch([example]))
        return _entity_items(truth), _entity_items(prediction)

    def quote(self, row: Row, truth: Any, prediction: Any) -> Quote:
        return highlighted(row.values[0], truth, prediction, entities)


def _entity_items(tags: list[str]) -> set[Item]:
    if isinstance(tags, Tags):
        return {(kind, (start, end)) for start, end, kind in tags.spans}
    return {(kind, (first, last)) for kind, first, last in entities(tags)}


def _note(example: Example) -> dict[str, Any]:
    """The `tags` by name if one is unseen, and for raw text the words' `offsets` and the true `spans`."""
    return json.loads(example.note) if example.note.startswith("{") else {}
