"""`kind: tagging`: a tag for each word, read from the word's first token, and the entities that the tags mark."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from lockstep import registry
from lockstep.doc import Doc, Offsets, Span
from lockstep.errors import InputError
from lockstep.readers.tags import TagReader
from lockstep.tasks import tag_schemes
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example, Window
from lockstep.tasks.labels import (
    ENOUGH_ROWS,
    UNSEEN,
    Doubt,
    Survey,
    check_unknown_labels,
    class_weights,
    note_on_positive_class,
    positive_class,
    surveyed_rows,
)
from lockstep.tasks.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torchmetrics import Metric

ONE_WORD, ENDLESS = 1.2, 1000  # mean words per sentence


@registry.extensible
class Tagging(Task):
    """It tags sentences that come cut into words, and reads a long one in windows that overlap.

    Attributes:
        weights: Each tag's weight in the loss.
        entities: Whether the tags mark entities, and are not classes of words such as parts of speech.
        moves: Which tag may follow which, as `tag_schemes.allowed_moves` gives it. None allows all.
        room: The most tokens of words in a window.
        overlap: The most tokens that a window shares with the next.
    """

    reader = TagReader
    head = "token"
    targets_per: ClassVar[Literal["example", "window", "pick"]] = "pick"
    loss_keys: ClassVar[tuple[str, ...]] = ("weight", "label_smoothing")
    default_metric = "f1"
    Statistics: ClassVar[type[Any]] = tag_schemes.SchemeStatistics

    class Options(Task.Options):
        constrained: bool = True
        overlap: NonNegativeInt = 128
        positive: Any = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.statistics = self.Statistics.of(self.survey)
        self.room = self.max_length - self.tokenizer.special_tokens(1)
        self.overlap = min(self.options.overlap, self.room // 2)
        self.settle_tags()
        self.settle_words()
        if not self.entities:
            self.default_metric = "accuracy"
        is_constrained = self.entities and self.options.constrained
        self.moves = self.statistics.moves(self.labels, self.survey.counts) if is_constrained else None
        self._is_binary = len(self.labels) == 2 and not self.entities
        self.positive = positive_class(self, self._is_binary)

    def settle_tags(self) -> None:
        self.weights = class_weights(self)
        self.entities = tag_schemes.mark_entities({tag: self.survey.counts.get(tag, 0) for tag in self.labels})

    def settle_words(self) -> None:
        """Words stay whole, so a saved task that cut them in a way of its own would be misread."""
        cuts = self.decided.of_kind.setdefault("cuts", [])
        if (cuts and self.entities) or self.survey.statistics.get("with_spans"):
            raise self.error("kind", f"it was trained to cut text, which takes an add-on.{registry.note_on_missing()}")

    def words_of(self, doc: Doc) -> list[Offsets]:
        """The words that get a tag."""
        if doc.words is None:
            raise InputError(f"{self.name} tags lists of words. Raw text takes an add-on.{registry.note_on_missing()}")
        return doc.words

    def true_doc(self, doc: Doc) -> Doc:
        """A labelled document in the form of a predicted one. Its tags have their names, and not their numbers."""
        return Doc(doc.texts, self.words_of(doc), list(map(self.labels.name, doc.tags or ())))

    # Training

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        sentences = [doc.text_at(self.words_of(doc)) for doc in docs]
        tokens = tokens_of_words(self.tokenizer, (word for words in sentences for word in words), self.room)
        examples = []
        for doc, words in zip(docs, sentences, strict=True):
            tags = self.true_doc(doc).label_names() if doc.meta.labelled else []
            target = [self.labels.ids.get(tag, UNSEEN) for tag in tags]
            weight = float(sum(self.weights[tag] for tag in target if tag != UNSEEN))
            examples.append(Example.of(self._windows([tokens[word] for word in words]), target, weight))
        return examples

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
        target = batch.tensor(batch.target.astype(np.int64))
        weights = None if np.equal(self.weights, 1).all() else batch.tensor(self.weights, logits.dtype)
        smoothing = self.spec.label_smoothing
        losses = cross_entropy(
            logits, target, weights, ignore_index=UNSEEN, reduction="none", label_smoothing=smoothing
        )
        return batch.weighted_sum(losses, batch.picks_per_example)

    # Predicting

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        docs, by_doc = [each.doc for each in batch.examples], logits.log_softmax(-1).split(batch.picks_per_example)
        return [self.tagged(doc, self.words_of(doc), rows) for doc, rows in zip(docs, by_doc, strict=True)]

    def best_path(self, log_probs: Tensor) -> tuple[list[int], list[float]]:
        """The likeliest tags that the scheme allows, and their probabilities. `log_probs` is [words, tags]."""
        path = tag_schemes.best_path(log_probs.numpy(), self.moves)
        return path, np.exp(log_probs.numpy()[np.arange(len(path)), path]).tolist()

    def tagged(self, doc: Doc, words: list[Offsets], log_probs: Tensor) -> Doc:
        """`doc` with a tag and its score for each of `words`, and with entities that score their words' mean."""
        path, scores = self.best_path(log_probs)
        predicted = Doc(doc.texts, words, [self.labels[tag] for tag in path], scores=scores)
        predicted.spans = [
            Span(words[first][0], words[last][1], label, fmean(scores[first : last + 1]))
            for label, first, last in self.found_entities(predicted)
        ]
        return predicted

    def found_entities(self, predicted: Doc) -> list[tuple[str, int, int]]:
        """Those of `marked_words` that a result lists."""
        return self.marked_words(predicted.label_names())

    def marked_words(self, tags: Sequence[str]) -> list[tuple[str, int, int]]:
        """The type, first word and last word of each entity. Where tags are classes of words, each word is one."""
        if self.entities:
            return sorted(tag_schemes.entities(tags), key=lambda entity: entity[1])
        return [(tag, at, at) for at, tag in enumerate(tags)]

    def result(self, doc: Doc) -> dict[str, Any]:
        return super().result(doc) | {"entities": [described(doc, span) for span in doc.spans or ()]}

    # Scoring

    def marks(self, doc: Doc) -> set[Span]:
        """What is scored of a true or predicted document: all that its tags mark."""
        words, marked = doc.words or [], self.marked_words(doc.tags or [])
        return {Span(words[first][0], words[last][1], label) for label, first, last in marked}

    def _items(self, doc: Doc) -> set[tuple[int, Hashable]]:
        """Entities all count in one class. Words count by their tag."""
        return {(0 if self.entities else self.labels.class_of(span.label), span) for span in self.marks(doc)}

    def metrics(self) -> dict[str, "Metric"]:
        from lockstep.tasks.scores import Mean, SetF1

        classes = len(self.labels) + 1  # the last stays empty, but saved tables of rows number their counts with it
        f1 = SetF1(self._items, classes, self.positive if self._is_binary else None)
        return {"f1": f1, "accuracy": Mean(_right_tags)}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[Doc], ...]:
        return batch.decoded(self, logits), [self.true_doc(example.doc) for example in batch.examples]

    def label_lines(self, example: Example, tokens: list[str]) -> dict[str, str]:
        tags = self.true_doc(example.doc).label_names()
        if len(tags) != len(example.picks):
            return {"label": repr(tags)}
        return {"tags": " ".join(f"{tokens[pick]}/{tag}" for pick, tag in zip(example.picks, tags, strict=True))}

    # Optional protocols

    def check_set(self, found: Survey) -> list[str]:
        return check_unknown_labels(self, found, "tag")

    def doubts(self) -> list[Doubt]:
        return list(_doubts_about_tags(self))

    def note_on_scores(self) -> str | None:
        return note_on_positive_class(self, self.positive) if self._is_binary else None

    def without_low_scores(self, doc: Doc, min_score: float) -> Doc:
        return replace(doc, spans=[span for span in doc.spans or () if span.score is None or span.score >= min_score])


def tokens_of_words(tokenizer: Tokenizer, words: Iterable[str], room: int) -> dict[str, list[int]]:
    """The ids of each of `words`: at least one, and at most the `room` of a window."""
    distinct = list(set(words))
    # The space makes byte-level tokenizers treat each word as they would inside a sentence.
    pieces = tokenizer.pieces([f" {word}" for word in distinct])
    return {word: ids[:room] or [tokenizer.unknown] for word, ids in zip(distinct, pieces, strict=True)}


def overlapping(sizes: Sequence[int], room: int, overlap: int) -> Iterator[tuple[range, range]]:
    """For each window, the words that it holds and those that it tags. Each word is tagged once.

    Args:
        sizes: Each word's number of tokens, from 1 to `room`.
        room: The most tokens in a window.
        overlap: The most tokens that a window shares with the next. They part the shared words in the middle.
    """
    edges = [0, *accumulate(sizes)]
    start = first = 0
    while (stop := bisect_right(edges, edges[start] + room) - 1) < len(sizes):
        following = bisect_left(edges, max(edges[stop] - overlap, edges[stop + 1] - room))
        middle = bisect_left(edges, (edges[following] + edges[stop]) / 2)
        if middle > first:
            yield range(start, stop), range(first, middle)
        start, first = following, middle
    yield range(start, stop), range(first, stop)


def described(doc: Doc, span: Span, with_score: bool = True) -> dict[str, Any]:
    """An entity of `doc`, as a result gives it."""
    entry = {"start": span.start, "end": span.end, "text": doc.text[span.start : span.end], "label": span.label}
    return entry | {"score": span.score} if with_score and span.score is not None else entry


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
