"""One tag per word, read from the word's first piece. Long sentences run in windows."""

import copy
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import regex
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

from lockstep.errors import InputError
from lockstep.readers.rows import Field, Row, Shape, Tags, Words
from lockstep.readers.spans import tags_over
from lockstep.readers.words import UNSPACED, split_at_spaces, split_words
from lockstep.tasks.base import Survey, Task
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.classification import softened_divergence
from lockstep.tasks.explainer import Explainer, Item, Quote, TagExplainer, highlighted
from lockstep.tasks.export_recipe import ExportRecipe
from lockstep.tasks.scores import note_on_positive_class, positive_class
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import NO_SPANS, Doubt, doubts_about_empty_rows, surveyed_rows
from lockstep.tasks.tagging.export import tagging_recipe
from lockstep.tasks.tagging.joints import split_at_joints, traits_of_joints
from lockstep.tasks.tagging.offsets import described, entity_ranges, joined_by_spaces, split_off_punctuation
from lockstep.tasks.tagging.schemes import (
    allowed_moves,
    best_path,
    entities,
    mark_entities,
    may_follow,
    may_precede,
    role_and_type,
    tags_of_parts,
)
from lockstep.tasks.tagging.scores import TagAccuracy, TagF1
from lockstep.tasks.word_parts import Cutter, Parts, traits_of_spans, traits_of_words
from lockstep.tasks.word_windows import checked_overlap, overlapping, tokens_of_words

UNSEEN = -100  # a tag that training never had: no loss, and scored as missed
OPENS_INSIDE = "opens an entity with I-"
MARKS_END, LEAVES_OPEN = "ends an entity with E- or S-", "ends an entity with B- or I-"
SPANS = "has character spans"
SPACELESS = "is in a script without spaces"
NO_WORD_HAS = "has a span that shares its word, so no word has "  # with the tag
NOISE = 0.01  # share of entities that may break a rule by mistake


class Tagging(Task):
    head = "token"
    targets_per = "pick"
    label_shape = Shape.TAGS
    default_options: ClassVar = {"constrained": True, "overlap": 128, "positive": None}
    loss_keys = ("weight", "label_smoothing")
    result_keys = ("prediction", "score", "offsets", "entities")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.raw_text and self.spec.labels and "O" not in self.spec.labels:  # they name the spans' types
            self.labels = ["O", *(f"{role}-{name}" for name in self.labels for role in "BI")]
            self.label_ids = {tag: index for index, tag in enumerate(self.labels)}
        self.weights = self.class_weights()
        self.entities = mark_entities({tag: self.survey.counts.get(tag, 0) for tag in self.labels}) or self.raw_text
        self.cutter = self._cutter()
        self.part_tags = self._add_tags_of_parts() if self.cutter.pattern else []
        self.room = self.max_length - self.tokenizer.special_tokens(1)
        self.overlap = self._overlap()
        self.moves = self._moves() if self.entities and self.options["constrained"] else None
        self.metric = self.spec.metric or ("f1" if self.entities else "accuracy")
        self._is_binary = len(self.labels) == 2 and not self.entities
        self.positive = positive_class(self, self._is_binary)

    @property
    def raw_text(self) -> bool:
        """Whether training had character spans, so that a text is cut by `split_words` and not at white space."""
        return SPANS in self.survey.traits

    def _cutter(self) -> Cutter:
        """Only entities can be put together again from the tags of parts."""
        has_parts = self.entities and self.spec.release != 2
        return Cutter(self.survey.traits if has_parts else {}, surveyed_rows(self))

    def _overlap(self) -> int:
        overlap = self.spec.options.get("overlap", 0) if self.spec.release == 2 else self.options["overlap"]
        return checked_overlap(self, overlap, self.room)

    def _add_tags_of_parts(self) -> list[list[int]]:
        """For each label, those of a word's first, middle and last part. Any that whole words never had are added."""
        if self.raw_text and not self.spec.labels:
            hidden = [trait.removeprefix(NO_WORD_HAS) for trait in self.survey.traits if trait.startswith(NO_WORD_HAS)]
            for tag in ("O", *sorted(hidden)):
                self._add_tag(tag, 1.0)
        found = []
        for tag in self.labels:  # and the added ones
            weight = self.weights[self.label_ids[tag]]
            found.append([self._add_tag(name, weight) for name in tags_of_parts(tag, self.labels)])
        return found

    def _add_tag(self, tag: str, weight: float) -> int:
        """The place of `tag` in `labels`, which gain it if they lack it."""
        if tag not in self.label_ids:
            self.label_ids[tag] = len(self.labels)
            self.labels.append(tag)
            self.weights = np.append(self.weights, weight)
        return self.label_ids[tag]

    def _over_parts(self, tag: int, parts: int) -> list[int]:
        """The tag of each part of a word with `tag`."""
        if parts == 1 or tag == UNSEEN:
            return [tag] * parts
        first, middle, last = self.part_tags[tag]
        return [first, *[middle] * (parts - 2), last]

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
            NO_SPANS: isinstance(label, Tags) and not label.spans,
        }
        return [trait for trait, found in traits.items() if found]

    @classmethod
    def traits_of_row(cls, row: Row) -> Iterable[str]:
        words, tags = row.values[0], row.values[-1]
        traits = list(cls.traits_of(tags))
        if not (text := "".join(words)).isascii() and regex.search(UNSPACED, text):
            traits.append(SPACELESS)
        if isinstance(tags, Tags):
            hidden = {f"B-{name}" for *_, name in tags.spans} - set(tags)
            return [*traits, *traits_of_spans(words, tags.spans), *(NO_WORD_HAS + tag for tag in sorted(hidden))]
        return [*traits, *traits_of_words(words), *traits_of_joints(words)]

    def doubts(self) -> list[Doubt]:
        return [*super().doubts(), *doubts_about_empty_rows(self)]

    def check_labels(self, found: Survey) -> list[str]:
        warnings = self.cutter.warnings(found)
        if found is self.survey:
            return warnings + super().check_labels(found)
        return warnings + [
            f"{found.first_seen[tag]}: the tag {tag!r} is not in the training data, so it counts as missed."
            for tag in found.counts
            if not self.knows(tag)
        ]

    def words_of(self, text: str) -> Words:
        """Cut a text into words with their character offsets, as the training data was cut."""
        return self.cutter.parts(split_words(text)) if self.raw_text else split_at_spaces(text)

    def words_in(self, row: Row) -> list[str]:
        """The words that `decode` gives a tag for. Those that have a tag each stay as the reader cut them."""
        words, tags = row.values[:2]
        if isinstance(words, Parts) or not isinstance(words, Words):
            return words
        if isinstance(tags, Tags):
            return self.cutter.parts(words)
        return self.words_of(words.text) if tags is None else words

    def _parts_of(self, words: list[str]) -> list[list[str]]:
        return [[word] if isinstance(words, Parts) else self.cutter.split(word) for word in words]

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        sentences = [self.words_in(row) for row in rows]
        parts = [self._parts_of(words) for words in sentences]
        pieces = tokens_of_words(self.tokenizer, (p for words in parts for word in words for p in word), self.room)
        return [self._encode_row(*each, pieces) for each in zip(rows, sentences, parts, strict=True)]

    def _encode_row(self, row: Row, words: list[str], parts: list[list[str]], pieces: dict[str, list[int]]) -> Example:
        tags = [] if row.values[1] is None else row.values[1]
        if isinstance(tags, Tags) and isinstance(words, Words) and len(words) != len(tags):
            tags = tags_over(words, tags.spans)
        ids, sizes = [self.label_id(tag, row) if self.knows(tag) else UNSEEN for tag in tags], list(map(len, parts))
        target = [each for tag, size in zip(ids, sizes, strict=False) for each in self._over_parts(tag, size)]
        weight = float(sum(self.weights[tag] for tag in target if tag != UNSEEN))
        windows = self._windows([pieces[part] for word in parts for part in word])
        return Example.of(windows, target, weight, note=self._note_for(words, tags, ids, sizes)).weighted(row.weight)

    def _note_for(self, words: list[str], tags: list[str], ids: list[int], sizes: list[int]) -> str:
        note: dict[str, Any] = {}
        if sum(sizes) > len(words):
            note["parts"] = sizes
        if UNSEEN in ids or note:
            note["tags"] = [tag if i == UNSEEN else self.labels[i] for tag, i in zip(tags, ids, strict=True)]
        if isinstance(words, Words) and (self.raw_text or isinstance(tags, Tags)):
            note["offsets"] = words.offsets
        if isinstance(tags, Tags):
            note["spans"] = tags.spans
        return json.dumps(note) if note else ""

    def _windows(self, words: list[list[int]]) -> list[Window]:
        windows = []
        for held, tagged in overlapping(list(map(len, words)), self.room, self.overlap):
            ids: list[int] = []
            picks = []
            for at in held:
                if at in tagged:
                    picks.append(len(ids))
                ids += words[at]
            windows.append(self.tokenizer.window(ids, picks=picks))
        return windows

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        """A word outside all entities takes the earlier model's tag, if that is of a type that this data lacks."""
        lacking = {role_and_type(tag)[1] for tag in self.survey.inherited}
        lacking -= {role_and_type(tag)[1] for tag in self.survey.counts}
        outside = [self.label_ids[tag] for tag in self.labels if role_and_type(tag)[0] == "O"]
        added = [
            self.label_ids.get(tag, UNSEEN) if role_and_type(tag)[1] in lacking else UNSEEN for tag in earlier.labels
        ]
        tags = np.array(added)[logits.argmax(-1).numpy()]
        completed = copy.copy(batch)
        completed.target = np.where(np.isin(batch.target, outside) & (tags != UNSEEN), tags, batch.target)
        return completed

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
        """The text is cut into this task's parts of words, which the teacher must not cut again in its own way."""
        parts = joined_by_spaces([part for word in self._parts_of(self.words_in(row)) for part in word])
        return row._replace(values=(Parts(parts.text, parts.offsets), *row.values[1:-1], None))

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        results = []
        for example, sentence in zip(
            batch.examples, logits.log_softmax(-1).split(batch.picks_per_example), strict=True
        ):
            note = _note(example)
            if "parts" in note:
                sentence = torch.stack([self._of_word(word) for word in sentence.split(note["parts"])])
            path = best_path(sentence.numpy(), self.moves)
            scores = sentence[range(len(path)), path].exp().tolist()
            result = {"prediction": [self.labels[tag] for tag in path], "score": scores}
            results.append(result | {key: value for key, value in note.items() if key == "offsets"})
        return results

    def _of_word(self, log_probs: Tensor) -> Tensor:
        """For each tag of a word, the mean log-probability of the tags that its parts would then have."""
        if len(log_probs) == 1:
            return log_probs[0]
        first, middle, last = torch.tensor(self.part_tags).T
        return torch.cat([log_probs[:1, first], log_probs[1:-1, middle], log_probs[-1:, last]]).mean(0)

    def readings(self, row: Row) -> list[Row]:
        """A task that learnt from tokenised text reads raw text twice.

        It is cut at white space for the `prediction`, and at punctuation too for the `entities`. Both readings are
        mostly the same tokens, and then share a pass of the encoder.
        """
        if self.raw_text or not isinstance(row.values[0], Words):
            return [row]
        return [row, row._replace(values=(self._entity_words(row), *row.values[1:]))]

    def _entity_words(self, row: Row) -> Words:
        """The words of an input's last reading, with their offsets."""
        words = row.values[0]
        if not isinstance(words, Words):
            return joined_by_spaces(words)
        if isinstance(words, Parts):
            return words
        if self.raw_text:
            return self.words_of(words.text)
        words = split_off_punctuation(words.text)
        if self.spec.release != 2:
            words = split_at_joints(words, self.survey.traits)
        return self.cutter.parts(words)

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

    def without_low_scores(self, result: dict[str, Any], min_score: float) -> dict[str, Any]:
        return result | {"entities": [each for each in result.get("entities", ()) if each["score"] >= min_score]}

    def empty_result(self) -> dict[str, Any]:
        return super().empty_result() | {"entities": []}

    def metrics(self) -> dict[str, Metric]:
        return {"f1": TagF1(self.labels, self.entities, self.positive), "accuracy": TagAccuracy()}

    def note_on_scores(self) -> str | None:
        return note_on_positive_class(self, self.positive) if self._is_binary else None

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
        is_spaceless = self.survey.traits.get(SPACELESS, 0) > NOISE * surveyed_rows(self)
        return tagging_recipe(self, super().export_recipe(), cuts_inside_runs=bool(self.cutter.pattern) or is_spaceless)


class EntityExplainer(TagExplainer):
    """Counts and marks whole entities, and not words."""

    task: Tagging
    unit = "entity type"

    def items(self, truth: Any, prediction: Any, example: Example, logits: Tensor) -> tuple[set[Item], set[Item]]:
        if self.task.raw_text:  # scores count characters, which the tags only approximate
            (prediction,), (truth,) = self.task.metric_inputs(logits, Batch([example]))
        return _entity_items(truth), _entity_items(prediction)

    def quote(self, row: Row, truth: Any, prediction: Any) -> Quote:
        return highlighted(self.task.words_in(row), truth, prediction, entities)


def _entity_items(tags: list[str]) -> set[Item]:
    if isinstance(tags, Tags):
        return {(kind, (start, end)) for start, end, kind in tags.spans}
    return {(kind, (first, last)) for kind, first, last in entities(tags)}


def _note(example: Example) -> dict[str, Any]:
    """Where they are needed: the `tags` by name, each word's number of `parts`, its `offsets`, and the true `spans`."""
    return json.loads(example.note) if example.note.startswith("{") else {}
