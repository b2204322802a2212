"""Each ordered pair of entities that share a window gets a probability for each type of link."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lockstep.addons.raw_text.bad_marks import MISSED, WIDENED, BadMarks, MarkStatistics
from lockstep.addons.raw_text.pair_task import PairTask, is_at_least
from lockstep.addons.raw_text.tagging import RawTextTagging
from lockstep.addons.raw_text.windows import WordWindows
from lockstep.addons.relations.pairs import new_head, output_names, pair_logits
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
    """The entities that lie wholly in one window."""

    window: int  # its number in the example
    entities: list[Span]
    first: np.ndarray  # each one's first word, counted from the window's start
    last: np.ndarray


class Scored(NamedTuple):
    """The pairs of one window."""

    example: int  # its number in the batch
    entities: list[Span]
    logits: Tensor  # [heads, tails, labels]
    possible: np.ndarray  # which of those can be a link


class Relations(PairTask):
    """With `joins`, it links the entities that the joined task finds. It always trains on those of its file."""

    reader = LinkReader
    loss_keys = ("weight",)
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
            for held in _held_by_window(windows, doc.spans or [], most=None):
                if len(inside := set(held.entities)) > MOST_IN_WINDOW:
                    raise InputError(
                        f"{doc.meta.where}: one window has {len(inside):,} entities, and the limit is "
                        f"{MOST_IN_WINDOW}. Cut the text into rows, or train with a lower max_length."
                    )
                apart = [link for link in apart if not {link.head, link.tail} <= inside]
            example.truncated = bool(apart)
            examples.append(example)
        return examples

    def _possible(self, names: Sequence[str], types: np.ndarray) -> np.ndarray:
        """[heads, tails, labels] for entities whose `types` index `names`: the links that such types have in training.

        An entity of a type that training lacked may have any link.
        """
        by_type = np.ones((len(names), len(names), len(self.labels)), bool)
        known = [(number, name) for number, name in enumerate(names) if name in self.statistics.entity_types]
        for head, head_name in known if self.options.constrained else ():
            for tail, tail_name in known:
                seen = self.statistics.links.get(head_name, {}).get(tail_name, ())
                by_type[head, tail] = False
                by_type[head, tail, [self.labels.id(label) for label in seen if self.labels.knows(label)]] = True
        return by_type[types[:, None], types] & ~np.eye(len(types), dtype=bool)[..., None]

    def scored_pairs(self, logits: Tensor, batch: Batch, entities: Sequence[Sequence[Span]]) -> Iterator[Scored]:
        """The pairs of each example's `entities`. `logits` have a row for each word's first and for its last token."""
        by_window, starts = logits.split(batch.picks_per_window), np.cumsum([0, *batch.windows_per_example])
        for number, (example, own) in enumerate(zip(batch.examples, entities, strict=True)):
            for held in _held_by_window(WordWindows.of(example), own):
                names, types = np.unique(np.array([span.label for span in held.entities], object), return_inverse=True)
                words = by_window[starts[number] + held.window].unflatten(0, (-1, 2))
                pairs = pair_logits(words, held.first, held.last, types, batch)
                yield Scored(number, held.entities, pairs.to(logits.dtype), self._possible(names.tolist(), types))

    def target(self, scored: Scored, doc: Doc) -> np.ndarray:
        """[heads, tails, labels]: which pairs of a window have which of the document's links."""
        places = {entity: place for place, entity in enumerate(scored.entities)}
        target = np.zeros_like(scored.possible)
        for link in doc.links or ():
            if link.head in places and link.tail in places and self.labels.knows(link.label):
                target[places[link.head], places[link.tail], self.labels.id(link.label)] = True
        return target

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return self._loss(logits, batch)

    def _loss(self, logits: Tensor, batch: Batch, absent: np.ndarray | None = None) -> Tensor:
        """With `absent`, which is [examples, labels], only the links of those labels that a row lacks count."""
        losses = [logits[:0].sum()] * len(batch.examples)  # zeros, with a gradient even if no window has a pair
        for scored in self.scored_pairs(logits, batch, _given_entities(batch)):
            target = self.target(scored, batch.examples[scored.example].doc)
            possible = scored.possible if absent is None else scored.possible & absent[scored.example] & ~target
            wanted, counted = batch.tensor(np.stack([target, possible])).to(logits.dtype)
            loss = binary_cross_entropy_with_logits(scored.logits, wanted, counted, reduction="sum")
            losses[scored.example] = losses[scored.example] + loss
        return batch.weighted_sum(torch.stack(losses))

    # Predicting

    def _linked(self, logits: Tensor, batch: Batch, entities: Sequence[list[Span]]) -> list[Doc]:
        """For each example, the links between its `entities`, each with its highest probability in any window."""
        found: list[dict[Link, float]] = [{} for _ in entities]
        for scored in self.scored_pairs(logits, batch, entities):
            scores, links = scored.logits.sigmoid().numpy(), found[scored.example]
            for head, tail, label in np.argwhere(scored.possible & (scores >= self.options.threshold)):
                link = Link(scored.entities[head], scored.entities[tail], self.labels[label])
                links[link] = max(links.get(link, 0.0), float(scores[head, tail, label]))
        return [
            Doc(example.doc.texts, spans=own, links=[replace(link, score=links[link]) for link in sorted(links)])
            for example, own, links in zip(batch.examples, entities, found, strict=True)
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
        return self._loss(logits, batch, unmarked)


def listed_links(text: str, links: Collection[Link]) -> str:
    return ", ".join(
        f"{text[link.head.start : link.head.end]} [{link.label}] -> {text[link.tail.start : link.tail.end]}"
        for link in sorted(links)
    )


def _given_entities(batch: Batch) -> list[list[Span]]:
    return [example.doc.spans or [] for example in batch.examples]


def _held_by_window(
    windows: WordWindows, entities: Sequence[Span], most: int | None = MOST_IN_WINDOW
) -> Iterator[Held]:
    """For each window that holds at least two of `entities`, the first `most` of them."""
    first, last = windows.words_of(entities)
    for window, (start, stop) in enumerate(windows.ranges):
        inside = np.flatnonzero((start <= first) & (first <= last) & (last < stop))[:most]
        if len(inside) > 1:
            yield Held(window, [entities[number] for number in inside], first[inside] - start, last[inside] - start)
