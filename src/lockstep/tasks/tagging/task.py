"""One tag per word, read from the word's first piece."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

from lockstep.addons.analysis.explainer import Explainer
from lockstep.addons.raw_text.export import adjust_recipe
from lockstep.addons.raw_text.marked_spans import tags_over
from lockstep.addons.raw_text.punctuation import finer_words, joints_in, usual_joints, without_outer_marks
from lockstep.addons.raw_text.word_parts import Cutter, places_between
from lockstep.addons.raw_text.words import UNSPACED, split_at_spaces
from lockstep.doc import Doc, Offsets, Span
from lockstep.readers.tags import TagReader
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.labels import Labels, class_weights, note_on_positive_class, positive_class
from lockstep.tasks.marking.task import MarkingTask, MarkStatistics, described
from lockstep.tasks.marking.windows import overlapping, tokens_of_words
from lockstep.tasks.scores import Mean, SetF1
from lockstep.tasks.survey import ENOUGH_ROWS, Doubt, surveyed_rows
from lockstep.tasks.tagging import schemes
from lockstep.tasks.tagging.explainer import TagExplainer
from lockstep.tasks.tagging.schemes import may_follow, may_precede, role_and_type

if TYPE_CHECKING:
    from lockstep.addons.export.recipe import ExportRecipe

UNSEEN = -100  # a tag that training never had: no loss, and scored as missed
NOISE = 0.01  # share of entities that may break a rule by mistake
ONE_WORD, ENDLESS = 1.2, 1000  # mean words per sentence


class Parts(list[Offsets]):
    """`Doc.words` that are not to be cut any further."""


@dataclass
class TagStatistics(MarkStatistics):
    opens_inside: int = 0  # rows in which an entity begins with I-
    marks_end: int = 0  # rows in which an entity ends with E- or S-
    leaves_open: int = 0  # rows in which an entity ends with B- or I-
    unspaced: int = 0  # rows in a script without spaces
    hidden_tags: dict[str, int] = field(default_factory=Counter)  # of spans that share their word with a longer span
    joints: dict[str, int] = field(default_factory=Counter)  # how tokenised text writes its hyphens and apostrophes

    def add(self, doc: Doc) -> None:
        super().add(doc)
        tags = doc.tags or []
        self.opens_inside += not all(map(may_follow, ["O", *tags], tags))
        self.marks_end += any(role_and_type(tag)[0] in "ES" for tag in tags)
        self.leaves_open += not all(map(may_precede, tags, [*tags[1:], "O"]))
        self.unspaced += not doc.text.isascii() and bool(regex.search(UNSPACED, doc.text))
        for tag in {f"B-{span.label}" for span in doc.spans or ()}.difference(tags):
            self.hidden_tags[tag] += 1
        if doc.spans is None:
            words = doc.text_at(doc.words or ())
            for place in places_between(words):
                self.places[place] += 1
            for joint in joints_in(words):
                self.joints[joint] += 1


class Tagging(MarkingTask):
    """Where words are cut into parts, each part has a row of logits.

    Attributes:
        raw_text: Whether training had character spans, and not text that was cut into words already.
        entities: Whether the tags mark entities, and are not classes of words such as parts of speech.
        moves: Which tag may follow which, as `schemes.allowed_moves` gives it. None allows all.
    """

    reader = TagReader
    targets_per = "pick"
    loss_keys = ("weight", "label_smoothing")
    Statistics = TagStatistics
    label_is = "tag"
    result_keys = ("offsets",)

    class Options(MarkingTask.Options):
        positive: Any = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.raw_text = bool(self.statistics.with_spans)
        if self.raw_text and self.spec.labels and "O" not in self.spec.labels:  # they name the spans' types
            tags = ["O", *(f"{role}-{name}" for name in self.labels for role in "BI")]
            self.labels = Labels(tags, self.name, self.labels.by_number)
        self.weights = class_weights(self)
        counts = {tag: self.survey.counts.get(tag, 0) for tag in self.labels}
        self.entities = self.raw_text or schemes.mark_entities(counts)
        if not self.entities:  # only entities can be put together again from the tags of parts
            self.cutter, self.default_metric = Cutter(()), "accuracy"
        self.part_tags = self._add_tags_of_parts() if self.cutter.pattern else []
        self.joints = self.decided.of_kind.setdefault("joints", usual_joints(self.statistics.joints))
        self.moves = self._moves() if self.entities and self.options.constrained else None
        self._is_binary = len(self.labels) == 2 and not self.entities
        self.positive = positive_class(self, self._is_binary)

    def _add_tags_of_parts(self) -> list[list[int]]:
        """For each label, those of a word's first, middle and last part. Any that whole words never had are added."""

        def add(tag: str, weight: float) -> int:
            if tag not in self.labels.ids:
                self.weights = np.append(self.weights, weight)
            return self.labels.add(tag)

        if self.raw_text and not self.spec.labels:
            for tag in ("O", *sorted(self.statistics.hidden_tags)):
                add(tag, 1.0)
        # The loop also reaches the tags that it adds.
        return [
            [add(name, self.weights[self.labels.ids[tag]]) for name in schemes.tags_of_parts(tag, self.labels)]
            for tag in self.labels
        ]

    def _moves(self) -> np.ndarray | None:
        """The moves between tags, under those rules that the training data keeps."""
        found, rules = self.statistics, list[Callable[[str, str], bool]]()
        opened = sum(count for tag, count in self.survey.counts.items() if role_and_type(tag)[0] in "BS")
        if found.opens_inside <= NOISE * opened:
            rules.append(may_follow)
        if found.marks_end and found.leaves_open <= NOISE * found.marks_end:
            rules.append(may_precede)
        return schemes.allowed_moves(self.labels, rules) if rules else None

    # Words

    def _is_raw(self, doc: Doc) -> bool:
        """Whether the text is cut into words as for character spans."""
        return doc.spans is not None or (doc.words is None and self.raw_text)

    def words_of(self, doc: Doc) -> list[Offsets]:
        """The words that get a tag. Those of a tokenised sentence stay as they are."""
        if self._is_raw(doc):
            return Parts(self.cut(doc.text))
        return split_at_spaces(doc.text) if doc.words is None else doc.words

    def _readings(self, doc: Doc) -> list[list[Offsets]]:
        """A task that learnt from tokenised text reads raw text twice.

        The text is cut at white space for the `prediction`, and at punctuation too for the `entities`.
        """
        if self.raw_text or doc.words is not None:
            return [self.words_of(doc)]
        finer = finer_words(doc.text, self.joints)
        return [self.words_of(doc), Parts(self.cutter.parts(doc.text, finer))]

    def _parts(self, doc: Doc, words: list[Offsets]) -> list[list[str]]:
        """The parts of each of `words`."""
        return [[word] if isinstance(words, Parts) else self.cutter.split(word) for word in doc.text_at(words)]

    def true_doc(self, doc: Doc) -> Doc:
        words = self.words_of(doc)
        tags = (doc.tags or []) if doc.spans is None else tags_over(words, doc.spans)
        return Doc(doc.texts, words, list(map(self.labels.name, tags)), spans=doc.spans)

    # Training

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        by_doc = [[self._parts(doc, words) for words in self._readings(doc)] for doc in docs]
        parts = (part for readings in by_doc for words in readings for word in words for part in word)
        tokens = tokens_of_words(self.tokenizer, parts, self.room)
        examples = []
        for doc, readings in zip(docs, by_doc, strict=True):
            windows = [self._windows([tokens[part] for word in words for part in word]) for words in readings]
            if len(readings) > 1:
                examples.append(_example_of_both(*windows))
                continue
            target = self._target(self.true_doc(doc).tags or [], readings[0]) if doc.meta.labelled else []
            weight = float(sum(self.weights[tag] for tag in target if tag != UNSEEN))
            examples.append(Example.of(windows[0], target, weight))
        return examples

    def _target(self, tags: list[str], words: list[list[str]]) -> list[int]:
        """The tag of each part of the `words`."""
        target = []
        for name, parts in zip(tags, words, strict=True):
            tag = self.labels.ids.get(name, UNSEEN)
            if len(parts) == 1 or tag == UNSEEN:
                target += [tag] * len(parts)
            else:
                first, middle, last = self.part_tags[tag]
                target += [first, *[middle] * (len(parts) - 2), last]
        return target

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

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        target, weights = batch.tensor(batch.target, torch.long), batch.tensor(self.weights, logits.dtype)
        smoothing = self.spec.label_smoothing
        losses = cross_entropy(
            logits, target, weights, ignore_index=UNSEEN, reduction="none", label_smoothing=smoothing
        )
        return batch.weighted_sum(losses, batch.picks_per_example)

    # Predicting

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        predicted = []
        for example, rows in zip(batch.examples, logits.log_softmax(-1).split(batch.picks_per_example), strict=True):
            doc, readings = example.doc, self._readings(example.doc)
            by_reading = [rows] if len(readings) == 1 else [rows[np.equal(example.target, each)] for each in (0, 1)]
            tagged = [self._tagged(doc, *each) for each in zip(readings, by_reading, strict=True)]
            tagged[0].spans = self._entities(tagged[-1])
            if self._is_raw(doc):
                tagged[0].extras["offsets"] = list(map(list, readings[0]))
            predicted.append(tagged[0])
        return predicted

    def _tagged(self, doc: Doc, words: list[Offsets], log_probs: Tensor) -> Doc:
        """`doc` with the best tag for each of `words`. `log_probs` has a row for each of their parts."""
        if len(log_probs) > len(words):
            by_word = log_probs.split(list(map(len, self._parts(doc, words))))
            log_probs = torch.stack([self._of_word(word) for word in by_word])
        path = schemes.best_path(log_probs.numpy(), self.moves)
        scores = np.exp(log_probs.numpy()[np.arange(len(path)), path]).tolist()
        return Doc(doc.texts, words, [self.labels[tag] for tag in path], scores=scores)

    def _of_word(self, log_probs: Tensor) -> Tensor:
        """For each tag of a word, the mean log-probability of the tags that its parts would then have."""
        if len(log_probs) == 1:
            return log_probs[0]
        first, middle, last = torch.tensor(self.part_tags).T
        return torch.cat([log_probs[:1, first], log_probs[1:-1, middle], log_probs[-1:, last]]).mean(0)

    def _entities(self, doc: Doc) -> list[Span]:
        """Those of a tagged document, each with the mean of its words' scores."""
        words, scores, spans = doc.words or [], doc.scores or [], []
        trims = self.entities and not self.raw_text
        for label, first, last in self.marked_words(doc.tags or []):
            kept = without_outer_marks(doc.text, words, first, last) if trims else (first, last)
            if kept:
                first, last = kept
                spans.append(Span(words[first][0], words[last][1], label, fmean(scores[first : last + 1])))
        return spans

    def marked_words(self, tags: Sequence[str]) -> list[tuple[str, int, int]]:
        """The type, first word and last word of each entity. Where tags are classes of words, each word is one."""
        if self.entities:
            return sorted(schemes.entities(tags), key=lambda entity: entity[1])
        return [(tag, at, at) for at, tag in enumerate(tags)]

    def result(self, doc: Doc) -> dict[str, Any]:
        return super().result(doc) | {"entities": [described(doc, span) for span in doc.spans or ()]}

    # Scoring

    def marks(self, doc: Doc) -> set[Span]:
        """What is scored of a true or predicted document: what its tags mark, unless its file has exact spans."""
        if self.entities and doc.spans is not None and doc.scores is None:
            return set(doc.spans)
        words = doc.words or []
        return {
            Span(words[first][0], words[last][1], label) for label, first, last in self.marked_words(doc.tags or [])
        }

    def _items(self, doc: Doc) -> set[tuple[int, Hashable]]:
        """Entities all count in one class. Words count by their tag, with one more class for all unseen tags."""
        unseen = len(self.labels)
        return {(0 if self.entities else self.labels.ids.get(span.label, unseen), span) for span in self.marks(doc)}

    def metrics(self) -> dict[str, Metric]:
        f1 = SetF1(self._items, len(self.labels) + 1, self.positive if self._is_binary else None)
        return {"f1": f1, "accuracy": Mean(_right_tags)}

    # Optional protocols

    def doubts(self) -> list[Doubt]:
        return [*_doubts_about_tags(self), *super().doubts()]

    def note_on_scores(self) -> str | None:
        return note_on_positive_class(self, self.positive) if self._is_binary else None

    def explainer(self) -> Explainer:
        return TagExplainer(self)

    def teacher_input(self, doc: Doc) -> Doc:
        """The text is cut into this task's parts of words, which the teacher must not cut again in its own way."""
        parts = Doc.from_words([part for word in self._parts(doc, self.words_of(doc)) for part in word])
        return Doc(parts.texts, Parts(parts.words or ()))

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        """A word outside all entities takes the earlier model's tag, if that is of a type that this data lacks."""
        lacking = {role_and_type(tag)[1] for tag in self.survey.inherited}
        lacking -= {role_and_type(tag)[1] for tag in self.survey.counts}
        ids = self.labels.ids
        outside = [ids[tag] for tag in self.labels if role_and_type(tag)[0] == "O"]
        added = [ids.get(tag, UNSEEN) if role_and_type(tag)[1] in lacking else UNSEEN for tag in earlier.labels]
        tags = np.array(added)[logits.argmax(-1).numpy()]
        completed = copy.copy(batch)
        completed.target = np.where(np.isin(batch.target, outside) & (tags != UNSEEN), tags, batch.target)
        return completed

    def adjust_export(self, recipe: ExportRecipe) -> None:
        is_unspaced = self.statistics.unspaced > NOISE * surveyed_rows(self.spec, self.survey)
        adjust_recipe(self, recipe, cuts_inside_runs=bool(self.cutter.pattern) or is_unspaced)


def _example_of_both(first: list[Window], second: list[Window]) -> Example:
    """An example with two readings of a text. Its target says which reading each pick is for.

    Both readings mostly have the same tokens, and then share their windows.
    """
    if [window.ids for window in first] != [window.ids for window in second]:
        sizes = [sum(len(window.picks) for window in reading) for reading in (first, second)]
        return Example.of(first + second, [0] * sizes[0] + [1] * sizes[1])
    example, further = Example.of(first), Example.of(second).picks
    picks = sorted([(pick, 0) for pick in example.picks] + [(pick, 1) for pick in further])
    example.picks, example.target = [pick for pick, _ in picks], [reading for _, reading in picks]
    return example


def _doubts_about_tags(task: Task) -> Iterator[Doubt]:
    """Signs that a file of tags was misread."""
    key, rows, counts = f"tasks.{task.name}", surveyed_rows(task.spec, task.survey), task.survey.counts
    words = sum(counts.values())
    if rows >= ENOUGH_ROWS and words < ONE_WORD * rows:
        remedy = f"If each row is one word, set {key}.group to the column that names its sentence"
        yield Doubt("sentences", f"nearly all {rows:,} sentences have one word. {remedy}.", grave=True)
    elif words > ENDLESS * rows:
        remedy = f"If the file does not mark their ends with blank lines, set {key}.group"
        yield Doubt("sentences", f"the sentences have {words // rows:,} words on average. {remedy}.")
    if all(label.lstrip("-").isdecimal() for label in task.labels):
        remedy = f"For entity F1, give their names in order, as in {key}.labels: [O, B-PER, I-PER]"
        yield Doubt("labels", f"the tags are numbers, so they are scored word by word. {remedy}.")
    if rows >= ENOUGH_ROWS and len(counts) == 1:
        yield Doubt("labels", f"every word has the tag {next(iter(counts))[:80]!r}. Check {key}.label.", grave=True)
    elif words >= 10 * ENOUGH_ROWS and len(counts) > words / 4:
        finding = f"{len(counts):,} tags on {words:,} words"
        yield Doubt("labels", f"{finding}. Check that {key}.label names the tags and not the words.", grave=True)


def _right_tags(predicted: Doc, true: Doc) -> list[bool]:
    return [found == wanted for found, wanted in zip(predicted.label_names(), true.label_names(), strict=True)]
