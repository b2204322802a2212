"""What `Tagging` gains: character spans as training data, words that are cut into parts, and raw text as input."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import regex
import torch
from torch import Tensor

from lockstep.addons.raw_text.bad_marks import MarkStatistics
from lockstep.addons.raw_text.cutting import CutsText
from lockstep.addons.raw_text.marked_spans import tags_over
from lockstep.addons.raw_text.offset_units import WORDS
from lockstep.addons.raw_text.punctuation import finer_words, joints_in, usual_joints, without_outer_marks
from lockstep.addons.raw_text.settings import OffsetsKey
from lockstep.addons.raw_text.word_parts import CHARACTERS, Cutter, places_between
from lockstep.addons.raw_text.words import UNSPACED
from lockstep.doc import Doc, Offsets, Span
from lockstep.readers.tag_roles import role_and_type
from lockstep.readers.tags import split_at_spaces
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.labels import Doubt, Labels, Survey
from lockstep.tasks.tag_schemes import SchemeStatistics

if TYPE_CHECKING:
    from lockstep.addons.export.tagger import WordsInCard
    from lockstep.tasks.tagging import Tagging
else:
    Tagging = object  # the registry mixes this class into it


class Parts(list[Offsets]):
    """`Doc.words` that are not to be cut any further."""


@dataclass
class TagStatistics(SchemeStatistics, MarkStatistics):
    unspaced: int = 0  # rows in a script without spaces
    hidden_tags: dict[str, int] = field(default_factory=Counter)  # of spans that share their word with a longer span
    joints: dict[str, int] = field(default_factory=Counter)  # how tokenised text writes its hyphens and apostrophes

    def add(self, doc: Doc) -> None:
        SchemeStatistics.add(self, doc)
        MarkStatistics.add(self, doc)
        self.unspaced += not doc.text.isascii() and bool(regex.search(UNSPACED, doc.text))
        for tag in {f"B-{span.label}" for span in doc.spans or ()}.difference(doc.tags or ()):
            self.hidden_tags[tag] += 1
        if doc.spans is None:
            words = doc.text_at(doc.words or ())
            for place in places_between(words):
                self.places[place] += 1
            for joint in joints_in(words):
                self.joints[joint] += 1


class RawTextTagging(CutsText, Tagging):
    """Where words are cut into parts, each part has a row of logits.

    Attributes:
        raw_text: Whether training had character spans, and not text that was cut into words already.
    """

    Statistics = TagStatistics
    result_keys = ("offsets",)

    def settle_tags(self) -> None:
        self.raw_text = bool(self.statistics.with_spans)
        if self.raw_text and self.spec.labels and "O" not in self.spec.labels:  # they name the spans' types
            tags = ["O", *(f"{role}-{name}" for name in self.labels for role in "BI")]
            self.labels = Labels(tags, self.name, self.labels.by_number)
        super().settle_tags()
        self.entities |= self.raw_text

    def settle_words(self) -> None:
        super().settle_words()
        if not self.entities:  # only entities can be put together again from the tags of parts
            self.cutter = Cutter(())
        self.part_tags = self._add_tags_of_parts() if self.cutter.pattern else []
        self.joints = self.decided.of_kind.setdefault("joints", usual_joints(self.statistics.joints))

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
            [add(name, self.weights[self.labels.ids[tag]]) for name in _tags_of_parts(tag, self.labels)]
            for tag in self.labels
        ]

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

        The text is cut at white space for the `prediction`, and at punctuation too for the `entities`. So is a list of
        words, if training had such lists with spans.
        """
        is_list_to_tag = doc.words is not None and doc.tags is None and not isinstance(doc.words, Parts)
        if is_list_to_tag and self.raw_text and WORDS in (OffsetsKey.of(self.spec).offsets or ""):
            return [self.words_of(doc), Parts(self.cut(doc.text))]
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
        whole = self.widened(doc).spans
        spans = whole and [replace(span, label=self.labels.name(f"B-{span.label}")[2:]) for span in whole]
        return Doc(doc.texts, words, list(map(self.labels.name, tags)), spans=spans)

    # Training

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        """Each reading of a text is encoded as a tokenised sentence, whose words are the parts."""
        by_doc = [[self._as_sentence(doc, words) for words in self._readings(doc)] for doc in docs]
        encoded = iter(super().encode([sentence for sentences in by_doc for sentence in sentences]))
        return [next(encoded) if len(each) == 1 else _example_of_both(next(encoded), next(encoded)) for each in by_doc]

    def _as_sentence(self, doc: Doc, words: list[Offsets]) -> Doc:
        """A document whose words are the parts of `words`, each with its tag."""
        if words is doc.words and not self.cutter.pattern:
            return doc
        by_word = self._parts(doc, words)
        sentence = Doc.from_words([part for parts in by_word for part in parts])
        if doc.meta.labelled and (tags := self.true_doc(doc).tags):
            sentence.tags = [tag for each in zip(tags, by_word, strict=True) for tag in self._tags_in_word(*each)]
            sentence.meta = doc.meta
        return sentence

    def _tags_in_word(self, tag: str, parts: list[str]) -> list[str]:
        if len(parts) == 1 or tag not in self.labels.ids:
            return [tag] * len(parts)
        first, middle, last = (self.labels[each] for each in self.part_tags[self.labels.ids[tag]])
        return [first, *[middle] * (len(parts) - 2), last]

    # Predicting

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        predicted = []
        for example, rows in zip(batch.examples, logits.log_softmax(-1).split(batch.picks_per_example), strict=True):
            doc, readings = example.doc, self._readings(example.doc)
            by_reading = [rows] if len(readings) == 1 else [rows[np.equal(example.target, each)] for each in (0, 1)]
            tagged = [self.tagged(doc, *each) for each in zip(readings, by_reading, strict=True)]
            tagged[0].spans = tagged[-1].spans
            if self._is_raw(doc):
                tagged[0].extras["offsets"] = list(map(list, readings[0]))
            predicted.append(tagged[0])
        return predicted

    def tagged(self, doc: Doc, words: list[Offsets], log_probs: Tensor) -> Doc:
        """`log_probs` has a row for each part of the `words`."""
        if len(log_probs) > len(words):
            sizes = np.array(list(map(len, self._parts(doc, words))))
            log_probs = torch.from_numpy(self._of_words(log_probs.numpy(), sizes))
        return super().tagged(doc, words, log_probs)

    def _of_words(self, log_probs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """For each word and tag, the mean log-probability of the tags that the word's `sizes` parts would then have."""
        first, middle, last = np.transpose(self.part_tags)
        starts, tags = np.cumsum(sizes) - sizes, np.tile(middle, (len(log_probs), 1))
        tags[starts], tags[starts + sizes - 1] = first, last
        tags[starts[sizes == 1]] = np.arange(len(middle))
        return np.add.reduceat(np.take_along_axis(log_probs, tags, 1), starts) / sizes[:, None]

    def found_entities(self, predicted: Doc) -> list[tuple[str, int, int]]:
        """After tokenised training data, an entity loses the punctuation at its ends, unless words were characters."""
        found, text, words = super().found_entities(predicted), predicted.text, predicted.words or []
        if self.raw_text or not self.entities or CHARACTERS in self.cutter.places:
            return found
        return [
            (label, *kept) for label, first, last in found if (kept := without_outer_marks(text, words, first, last))
        ]

    def marks(self, doc: Doc) -> set[Span]:
        """A true document counts by its exact spans, if its file has them."""
        if self.entities and doc.spans is not None and doc.scores is None:
            return set(doc.spans)
        return super().marks(doc)

    # Optional protocols

    def check_set(self, found: Survey) -> list[str]:
        if found is self.survey and OffsetsKey.of(self.spec).offsets and not (self.raw_text or self.spec.joins):
            raise self.error("offsets", "it is for spans, and the training data has tags. Remove the key.")
        return self.check_marks(found) + super().check_set(found)

    def doubts(self) -> list[Doubt]:
        return self.doubts_about_spans() + super().doubts()

    def teacher_input(self, doc: Doc) -> Doc:
        """The text is cut into this task's parts of words, which the teacher must not cut again in its own way."""
        parts = Doc.from_words([part for word in self._parts(doc, self.words_of(doc)) for part in word])
        return Doc(parts.texts, Parts(parts.words or ()))

    def words_in_card(self) -> WordsInCard:
        from lockstep.addons.raw_text.for_export import words_in_card

        return words_in_card(self)


def _tags_of_parts(tag: str, tags: Sequence[str]) -> list[str]:
    """The tags of the first, a middle and the last part of a word with `tag`. They are among `tags` if possible."""
    role, kind = role_and_type(tag)
    if role == "O":
        return [tag] * 3
    known = {role_and_type(each): each for each in (*tags, tag)}
    roles = ("B" if role in "BS" else "I", "I", "E" if role in "ES" else "I")
    return [known.get((each, kind), f"{each}-{kind}".removesuffix("-")) for each in roles]


def _example_of_both(first: Example, second: Example) -> Example:
    """An example with two readings of a text. Its target says which reading each pick is for.

    Both readings mostly have the same tokens, and then share their windows.
    """
    shift = 0 if (first.ids, first.lengths) == (second.ids, second.lengths) else len(first.ids)
    picks = sorted([(pick, 0) for pick in first.picks] + [(shift + pick, 1) for pick in second.picks])
    both = replace(first, picks=[pick for pick, _ in picks], target=[reading for _, reading in picks], weight=1.0)
    if shift:
        both.ids, both.types = first.ids + second.ids, first.types + second.types
        both.lengths = first.lengths + second.lengths
    return both
