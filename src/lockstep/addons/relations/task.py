"""Each ordered pair of entities that share a window gets a probability for each type of link."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lockstep.addons.raw_text.bad_marks import MISSED, WIDENED, BadMarks, MarkStatistics
from lockstep.addons.raw_text.pair_task import PairTask, is_at_least
from lockstep.addons.raw_text.tagging import RawTextTagging
from lockstep.addons.raw_text.windows import WordWindows, sum_over_windows
from lockstep.addons.relations.pairs import Entities, LabelsByPair, Pairs, new_head, output_names
from lockstep.addons.relations.reader import LinkReader
from lockstep.addons.spans.task import Spans
from lockstep.doc import Doc, Link, Span
from lockstep.errors import InputError
from lockstep.readers.tag_roles import role_and_type
from lockstep.schema import Probability
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.labels import Doubt, Survey
from lockstep.tasks.tagging import described

if TYPE_CHECKING:
    from torchmetrics import Metric

    from lockstep.addons.analysis.explainer import Explainer

MAX_TYPES = 100  # each adds 204 outputs for every token that is read
MAX_OUTPUTS = 2**27  # of one row. They take a gigabyte.
MOST_IN_WINDOW = 300  # entities. Time and memory grow with their square.
NO_LINK = re.compile(r"(?i)no[-_ ]?(relation|rel|link)|none|n/?a|null")  # what data sets call a pair with no link


@dataclass
class LinkStatistics(MarkStatistics):
    entity_types: dict[str, int] = field(default_factory=Counter)  # how many rows have each
    links: dict[str, Any] = field(default_factory=dict)  # rows by a link's head type, then tail type, then own type

    def add(self, doc: Doc) -> None:
        super().add(doc)
        for name in {span.label for span in doc.spans or ()}:
            self.entity_types[name] += 1
        for head, tail, label in {(link.head.label, link.tail.label, link.label) for link in doc.links or ()}:
            self.links.setdefault(head, {}).setdefault(tail, Counter())[label] += 1


class Held(NamedTuple):
    """The entities that share a window with another one."""

    entities: Entities
    numbers: np.ndarray  # the number that each has in `numbered`. Several windows may hold it.
    numbered: list[dict[Span, int]]  # each example's entities in their order, with numbers that count through the batch


class Relations(PairTask):
    """With `joins`, it links the entities that the joined task finds. It always trains on those of its file."""

    reader = LinkReader
    loss_keys = ("weight",)
    scores_on_device = True  # each word has hundreds of outputs
    Statistics = LinkStatistics
    label_is = mark_is = "link"
    marks_key = "relations"
    joined: Spans | RawTextTagging | None = None

    class Options(PairTask.Options):
        entities: Any = None  # their column
        threshold: Probability = 0.4

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if len(self.labels) > MAX_TYPES:
            raise self.error("label", f"there are {len(self.labels):,} types of links, and the limit is {MAX_TYPES}.")

    def build_on(self, joined: Task) -> None:
        if not (isinstance(joined, Spans) or (isinstance(joined, RawTextTagging) and joined.raw_text)):
            raise self.error(
                "joins",
                f"{joined.name} finds no entities in raw text. Join a task of the kind spans or tagging that does. "
                f"To take the entities as given, let {joined.name} join {self.name}.",
            )
        for key, same in (
            ("text", self.spec.text == joined.spec.text),
            ("max_length", self.spec.max_length in (None, joined.max_length)),
            ("options.overlap", "overlap" not in self.spec.options),
        ):
            if not same:
                raise self.error(key, f"it reads the tokens of {joined.name}, which it joins. Set the key there.")
        self.joined, self.max_length = joined, joined.max_length
        self.cutter, self.widens, self.room, self.overlap = joined.cutter, joined.widens, joined.room, joined.overlap
        self.decided.max_length, self.decided.options["overlap"] = joined.max_length, joined.overlap
        self.decided.of_kind["cuts"] = joined.decided.of_kind["cuts"]

    # Training

    def outputs_for(self, labels: Sequence[str]) -> list[str]:
        return output_names(labels)

    def head_layers(self, hidden_size: int) -> nn.Module:
        return new_head(hidden_size, self.outputs)

    def encode(self, docs: Sequence[Doc]) -> list[Example]:
        examples = []
        for doc, windows, example in self.word_examples(docs):
            if example.weight > (most := MAX_OUTPUTS // (2 * self.outputs)):
                raise InputError(
                    f"{doc.meta.where}: its windows have {example.weight:,} words, and the limit for "
                    f"{len(self.labels)} types of links is {most:,}. Cut the text into rows."
                )
            apart = [link for link in doc.links or () if link.head != link.tail]
            for _, held, *_ in _held_by_window(windows, spans := doc.spans or []):
                if len(inside := {spans[number] for number in held}) > MOST_IN_WINDOW:
                    raise InputError(
                        f"{doc.meta.where}: one window has {len(inside):,} entities, and the limit is "
                        f"{MOST_IN_WINDOW}. Cut the text into rows, or train with a lower max_length."
                    )
                apart = [link for link in apart if not {link.head, link.tail} <= inside]
            example.truncated = bool(apart)
            examples.append(example)
        return examples

    @cached_property
    def _types(self) -> dict[str, int]:
        """A number for each type of entity whose links are constrained."""
        names = self.statistics.entity_types if self.options.constrained else ()
        return {name: number for number, name in enumerate(names)}

    @cached_property
    def _seen(self) -> LabelsByPair:
        """The links that each pair of `_types` has in training."""
        triples = [
            (self._types[head], self._types[tail], self.labels.id(label))
            for head, tails in self.statistics.links.items()
            for tail, labels in tails.items()
            for label in labels
            if head in self._types and tail in self._types and self.labels.knows(label)
        ]
        return LabelsByPair(triples, len(self.labels))

    def _held(self, batch: Batch, entities: Sequence[Sequence[Span]]) -> Held:
        """Of each example's `entities`. A window takes the first `MOST_IN_WINDOW`."""
        words = np.array(batch.picks_per_window) // 2
        starts, sizes, found = np.cumsum(words) - words, np.zeros_like(words), [np.zeros((3, 0), int)]
        numbered: list[dict[Span, int]] = []
        first_window = first_entity = 0
        for example, own in zip(batch.examples, entities, strict=True):
            numbered.append({entity: number for number, entity in enumerate(sorted(set(own)), first_entity)})
            numbers = np.array([numbered[-1][entity] for entity in own], int)
            for window, held, first, last in _held_by_window(WordWindows.of(example), own):
                start = starts[first_window + window]
                found.append(np.array([numbers[held], start + first, start + last])[:, :MOST_IN_WINDOW])
                sizes[first_window + window] = found[-1].shape[1]
            first_window, first_entity = first_window + len(example.lengths), first_entity + len(numbered[-1])
        numbers, first, last = np.concatenate(found, 1)
        type_of = dict(self._types)
        types = np.array([type_of.setdefault(each.label, len(type_of)) for own in numbered for each in own], int)
        return Held(Entities(sizes, first, last, types[numbers], words.sum()), numbers, numbered)

    def _possible(self, entities: Entities, pairs: Pairs) -> np.ndarray:
        """[windows, heads, tails, labels]: the links that such types have in training. Other types may have any."""
        types, is_real = entities.types[pairs.entities], pairs.is_real[..., None]
        is_free = types[..., None] >= len(self._types)
        is_pair = is_real & is_real.mT & ~np.eye(types.shape[1], dtype=bool)
        return (self._seen.among(types) | (is_free | is_free.mT)[..., None]) & is_pair[..., None]

    def loss_inputs(self, batch: Batch) -> tuple[Entities, list[Pairs], list[np.ndarray]]:
        """The given entities and their pairs. For each group of those, which links are true, and which are possible."""
        entities, numbers, numbered = self._held(batch, _given_entities(batch))
        triples = [
            (own[link.head], own[link.tail], self.labels.id(link.label))
            for example, own in zip(batch.examples, numbered, strict=True)
            for link in example.doc.links or ()
            if link.head in own and link.tail in own and self.labels.knows(link.label)
        ]
        true, groups = LabelsByPair(triples, len(self.labels)), list(entities.pairs())
        marks = [np.stack([true.among(numbers[pairs.entities]), self._possible(entities, pairs)]) for pairs in groups]
        return entities, groups, marks

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return sum_over_windows(self._losses(logits, batch), logits, batch)

    def _losses(
        self, logits: Tensor, batch: Batch, absent: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """With `absent`, which is [windows, labels], only the links of those labels that a window lacks count."""
        entities, groups, marks = batch.loss_inputs(self)
        for (pairs, own), (true, counted) in zip(entities.scored(groups, logits, batch), marks, strict=True):
            if absent is not None:
                counted = counted & absent[pairs.windows, None, None] & ~true
            wanted, weights = batch.tensor(np.stack([true, counted])).to(logits.dtype)
            yield pairs.windows, binary_cross_entropy_with_logits(own, wanted, weights, reduction="none").sum((1, 2, 3))

    # Predicting

    def _linked(self, logits: Tensor, batch: Batch, entities: Sequence[list[Span]]) -> list[Doc]:
        """For each example, the links between its `entities`, each with its highest probability in any window."""
        held, numbers, numbered = self._held(batch, entities)
        labels, spans = sorted(self.labels), [span for own in numbered for span in own]
        shape, places = (len(spans), len(spans), len(labels)), np.array([labels.index(each) for each in self.labels])
        found, scores = [np.zeros(0, int)], [np.zeros(0)]
        for pairs, own in held.scored(held.pairs(), logits, batch):
            probabilities, ends = own.sigmoid().cpu().double().numpy(), numbers[pairs.entities]
            chosen = np.nonzero(self._possible(held, pairs) & (probabilities >= self.options.threshold))
            window, head, tail, label = chosen
            found.append(np.ravel_multi_index((ends[window, head], ends[window, tail], places[label]), shape))
            scores.append(probabilities[chosen])
        distinct, which = np.unique(np.concatenate(found), return_inverse=True)  # they sort as their links do
        highest = np.zeros(len(distinct))
        np.maximum.at(highest, which, np.concatenate(scores))
        pair, label = np.divmod(distinct, len(labels))
        head, tail = np.divmod(pair, len(spans))
        columns = zip(head.tolist(), tail.tolist(), label.tolist(), highest.tolist(), strict=True)
        links = [Link(spans[one], spans[other], labels[number], score) for one, other, number, score in columns]
        edges = np.searchsorted(head, np.cumsum([0, *map(len, numbered)]))
        return [
            Doc(example.doc.texts, spans=own, links=links[start:stop])
            for example, own, (start, stop) in zip(batch.examples, entities, pairwise(edges), strict=True)
        ]

    def decode(self, logits: Tensor, batch: Batch) -> list[Doc]:
        docs = (example.joined_prediction or example.doc for example in batch.examples)
        # The likeliest come first, since a window takes only so many.
        return self._linked(logits, batch, [sorted(doc.spans or (), key=lambda e: -(e.score or 0)) for doc in docs])

    def described(self, doc: Doc, mark: Link, with_score: bool = True) -> dict[str, Any]:
        head, tail = (described(doc, end, with_score) for end in (mark.head, mark.tail))
        entry = {"head": head, "tail": tail, "label": mark.label}
        return entry | {"score": mark.score} if with_score and mark.score is not None else entry

    # Scoring

    def widened(self, doc: Doc) -> Doc:
        """An entity that comes with the input is scored as it is given."""
        return super().widened(doc) if self.joined else doc

    def true_doc(self, doc: Doc) -> Doc:
        doc = self.widened(doc)
        links = [replace(link, label=self.labels.name(link.label)) for link in doc.links or ()]
        return Doc(doc.texts, spans=doc.spans, links=sorted(links))

    def marks(self, doc: Doc) -> list[Link] | None:
        return doc.links

    def metrics(self) -> dict[str, "Metric"]:
        from lockstep.addons.relations.scores import GivenEntitiesF1

        return super().metrics() | ({"f1_given": GivenEntitiesF1(self.counted)} if self.spec.joins else {})

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[list[Doc], ...]:
        """With a joined task, the third are the links between the file's own entities."""
        entities = [self.widened(example.doc).spans or [] for example in batch.examples]
        given = [self._linked(logits, batch, entities)] if self.spec.joins else []
        return *super().metric_inputs(logits, batch), *given

    def label_lines(self, example: Example, tokens: list[str]) -> dict[str, str]:
        return {"links": listed_links(example.doc.text, self.true_doc(example.doc).links or ()) or "none"}

    # Optional protocols

    def without_low_scores(self, doc: Doc, min_score: float) -> Doc:
        """A link goes with either of its ends, as the joined task leaves those out."""

        def is_kept(link: Link) -> bool:
            return all(is_at_least(part.score, min_score) for part in (link, link.head, link.tail))

        return replace(doc, links=list(filter(is_kept, doc.links or ())))

    def group_keys(self, doc: Doc) -> list[Sequence[str]]:
        return [doc.texts]

    def bad_marks(self, survey: Survey) -> BadMarks:
        """The joined task counts the edges inside words. An entity that is given is never missed."""
        bad, left_out = super().bad_marks(survey), (MISSED, WIDENED) if self.spec.joins else (MISSED,)
        return bad._replace(found={problem: each for problem, each in bad.found.items() if problem not in left_out})

    def doubts(self) -> list[Doubt]:
        doubts = self.doubts_about_marks()
        if none := [label for label in self.labels if NO_LINK.fullmatch(label) and not self.spec.labels]:
            remedy = f"If it means no link, set tasks.{self.name}.skip_labels: {none}. If not, list it in `labels`"
            doubts = [*doubts, Doubt("labels", f"the type {none[0]!r} is learnt and scored as a link. {remedy}.")]
        if doubts or not self.joined:
            return doubts
        types = {name for head, tails in self.statistics.links.items() for name in (head, *tails)}
        found = {*self.joined.labels, *(role_and_type(tag)[1] for tag in self.joined.labels)}
        return [
            Doubt(
                "labels",
                f"links have an end of the type {name[:80]!r}, which {self.joined.name} cannot find. "
                "Do `options.entities` and its `label` name one column?",
            )
            for name in sorted(types - found)
        ]

    def note_on_cut_rows(self) -> str:
        return (
            "have a link that no window holds, which counts as missed. Windows hold any link that reaches over up to "
            f"{self.overlap} tokens. For longer ones, raise tasks.{self.spec.joins or self.name}.options.overlap, "
            "which is at most half of max_length."
        )

    def note_on_scores(self) -> str | None:
        if not self.joined:
            return None
        return f"{self.name}: f1 is end to end, with what {self.joined.name} finds. f1_given has the file's entities."

    def explainer(self) -> "Explainer":
        from lockstep.addons.relations.for_analysis import LinkExplainer

        return LinkExplainer(self)

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        """Adds the links that the earlier model finds, if they are of a type that this data lacks."""
        assert isinstance(earlier, Relations)
        found, examples = earlier._linked(logits, Batch(batch.examples), _given_entities(batch)), []
        for example, predicted in zip(batch.examples, found, strict=True):
            added = [link for link in predicted.links or () if link.label in self.survey.inherited]
            examples.append(replace(example, doc=replace(example.doc, links=[*(example.doc.links or ()), *added])))
        return Batch(examples).to(batch.device)

    def loss_of_absence(self, unmarked: np.ndarray, logits: Tensor, batch: Batch) -> Tensor:
        by_window = np.repeat(unmarked, batch.windows_per_example, 0)
        return sum_over_windows(self._losses(logits, batch, by_window), logits, batch)


def listed_links(text: str, links: Collection[Link]) -> str:
    return ", ".join(
        f"{text[link.head.start : link.head.end]} [{link.label}] -> {text[link.tail.start : link.tail.end]}"
        for link in sorted(links)
    )


def _given_entities(batch: Batch) -> list[list[Span]]:
    return [example.doc.spans or [] for example in batch.examples]


def _held_by_window(
    windows: WordWindows, entities: Sequence[Span]
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each window that holds two or more whole `entities`: its number, theirs, and their first and last words."""
    first, last = windows.words_of(entities)
    for window, (start, stop) in enumerate(windows.ranges):
        (held,) = ((start <= first) & (first <= last) & (last < stop)).nonzero()
        if len(held) > 1:
            yield window, held, first[held] - start, last[held] - start
