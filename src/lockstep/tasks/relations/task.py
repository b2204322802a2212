"""Each ordered pair of entities that share a window gets a probability for each type of link."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric

from lockstep.errors import InputError
from lockstep.readers.rows import Field, Row, Shape, Span
from lockstep.readers.words import split_at_spaces, split_words
from lockstep.tasks.base import Survey, Task
from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.explainer import Explainer
from lockstep.tasks.relations.cells import EntityCell, Link, LinkCell
from lockstep.tasks.relations.constraints import Constraints, traits_of_types
from lockstep.tasks.relations.explainer import LinkExplainer
from lockstep.tasks.relations.pairs import new_head, output_names, pair_logits
from lockstep.tasks.relations.passage import MOST_IN_WINDOW, Held, Passage, as_links, as_span
from lockstep.tasks.relations.scores import LinkF1
from lockstep.tasks.spans import Spans
from lockstep.tasks.spans.options import check_decoding_options
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.survey import Doubt, doubts_about_spellings, surveyed_rows
from lockstep.tasks.tagging import Tagging
from lockstep.tasks.tagging.schemes import role_and_type
from lockstep.tasks.word_parts import Cutter, traits_of_spans
from lockstep.tasks.word_windows import checked_overlap, edge_window, overlapping, tokens_of_words

MAX_TYPES = 100  # each adds 204 outputs for every token that is read
MAX_OUTPUTS = 2**27  # of one row. They take a gigabyte.


class Scored(NamedTuple):
    """The pairs of one window."""

    example: int  # its number in the batch
    entities: list[Span]
    logits: Tensor  # [heads, tails, labels]
    possible: np.ndarray  # which of those can be a link


class Relations(Task):
    """With `joins`, it reads the same tokens as its `host`, whose entities it links. It always trains on given ones."""

    head = "token"
    label_shape = LinkCell()
    max_texts = 1
    default_metric = "f1"
    default_options: ClassVar = {"entities": None, "constrained": True, "overlap": 128, "threshold": 0.4}
    unused_keys = ("class_weights",)
    loss_keys = ("weight",)
    result_keys = ("prediction", "score", "relations")
    builds_on_host = True
    host: Spans | Tagging | None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not self.labels:
            raise self.error("label", "no training row has a link. Does this key name the right column?")
        if len(self.labels) > MAX_TYPES:
            raise self.error("label", f"there are {len(self.labels):,} types of links, and the limit is {MAX_TYPES}.")
        self.cutter = Cutter(self.survey.traits, surveyed_rows(self))
        self.room = self.max_length - self.tokenizer.special_tokens(1)
        self.overlap = checked_overlap(self, self.options["overlap"], self.room)
        check_decoding_options(self)
        self.threshold = self.options["threshold"]

    def build_on(self, host: Task) -> None:
        if not (isinstance(host, Spans) or (isinstance(host, Tagging) and host.raw_text)):
            raise self.error(
                "joins",
                f"{host.name} finds no entities in raw text. Join a task of the kind spans or tagging that does. "
                f"To take the entities as given, let {host.name} join {self.name}.",
            )
        for key, same in (
            ("text", self.spec.text == host.spec.text),
            ("max_length", self.spec.max_length in (None, host.max_length)),
            ("options.overlap", "overlap" not in self.spec.options),
        ):
            if not same:
                raise self.error(key, f"it reads the tokens of {host.name}, which it joins. Set the key there.")
        self.host, self.max_length = host, host.max_length
        self.cutter, self.room, self.overlap = host.cutter, host.room, host.overlap

    # Reading and checking the data

    @classmethod
    def input_fields(cls, spec: TaskSpec) -> list[Field]:
        text, entities, _ = cls.fields(spec)
        return [text] if spec.joins else [text, entities]

    @classmethod
    def fields(cls, spec: TaskSpec) -> list[Field]:
        column = spec.options.get("entities")
        return [
            Field("text", Shape.TEXT, spec.text_columns[0]),
            Field("options.entities", EntityCell(), column if isinstance(column, int | None) else str(column)),
            Field("label", LinkCell(), spec.label_column),
        ]

    @classmethod
    def labels_in(cls, label: Any) -> Iterable[str]:
        return [link.label for link in label]

    @classmethod
    def traits_of_row(cls, row: Row) -> Iterable[str]:
        text, entities, links = row.values
        return [*traits_of_types(entities, links), *traits_of_spans(split_words(text), entities)]

    def doubts(self) -> list[Doubt]:
        doubts = list(doubts_about_spellings(self))
        if self.host:
            types = {entity_type for pair in self.constraints.seen for entity_type in pair}
            for name in sorted(types - {*self.host.labels, *(role_and_type(tag)[1] for tag in self.host.labels)}):
                finding = f"links have an end of the type {name[:80]!r}, which {self.host.name} cannot find."
                doubts.append(Doubt("labels", f"{finding} Do `options.entities` and its `label` name one column?"))
        return doubts

    def check_labels(self, found: Survey) -> list[str]:
        if found is self.survey:
            return super().check_labels(found)
        return [
            f"{found.first_seen[name]}: the link {name[:80]!r} is not in the training data, so it counts as missed."
            for name in found.counts
            if not self.knows(name)
        ]

    def note_on_cut_rows(self) -> str:
        return (
            "have a link that no window holds, which counts as missed. Windows hold any link that reaches over up to "
            f"{self.overlap} tokens. For longer ones, raise tasks.{self.spec.joins or self.name}.options.overlap, "
            "which is at most half of max_length."
        )

    def group_keys(self, row: Row) -> list[Sequence[Any]]:
        return [row.values[:1]]

    @classmethod
    def is_empty(cls, inputs: Sequence[Any]) -> bool:
        return super().is_empty(inputs[:1])

    def is_like(self, other: Task) -> bool:
        if not (isinstance(other, Relations) and super().is_like(other)):
            return False
        return len({(each.spec.joins, each.cutter.pattern, each.room, each.overlap) for each in (self, other)}) == 1

    # Training

    @cached_property
    def outputs(self) -> int:
        return len(output_names(self.labels))

    def outputs_for(self, labels: Sequence[str]) -> list[str]:
        return output_names(labels)

    def head_layers(self, hidden_size: int) -> nn.Module:
        return new_head(hidden_size, self.outputs)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        texts = [self.cutter.parts(split_words(row.values[0])) for row in rows]
        tokens_of = tokens_of_words(self.tokenizer, chain(*texts), self.room)
        examples = []
        for row, words in zip(rows, texts, strict=True):
            tokens = [tokens_of[word] for word in words]
            held = [(each.start, each.stop) for each, _ in overlapping(list(map(len, tokens)), self.room, self.overlap)]
            entities = row.values[1] or ()  # to predict with a host, a row has only its text
            links = [link._replace(label=self.label_name(link.label)) for link in row.values[-1] or ()]
            passage = Passage(words.text, words.offsets, held, entities, links)
            self._check_size(passage, row)
            windows = [edge_window(self.tokenizer, tokens[start:stop]) for start, stop in held]
            weight = sum(stop - start for start, stop in held)  # as the host's, so that neither loss drowns the other
            example = Example.of(windows, (), weight, not passage.holds_its_links(), passage.note)
            examples.append(example.weighted(row.weight))
        return examples

    def _check_size(self, passage: Passage, row: Row) -> None:
        words, most = sum(stop - start for start, stop in passage.windows), MAX_OUTPUTS // (2 * self.outputs)
        if words > most:
            raise InputError(
                f"{row.where}: its windows have {words:,} words, and the limit for {len(self.labels)} types of links "
                f"is {most:,}. Cut the text into rows."
            )
        for held in passage.holding(passage.entities, None):
            if len(held.entities) > MOST_IN_WINDOW:
                raise InputError(
                    f"{row.where}: one window has {len(held.entities):,} entities, and the limit is {MOST_IN_WINDOW}. "
                    "Cut the text into rows, or train with a lower max_length."
                )

    @cached_property
    def constraints(self) -> Constraints:
        return Constraints(self)

    def _scored(self, logits: Tensor, batch: Batch, windows: Sequence[Iterable[Held]]) -> Iterator[Scored]:
        """The pairs in each example's `windows`. `logits` have a row for each word's first and for its last token."""
        picks = np.diff(np.searchsorted(batch.picks, [*batch.starts, len(batch.ids)]))
        by_window = logits[:, : self.outputs].split(picks.tolist())
        starts = np.cumsum([0, *(len(example.lengths) for example in batch.examples)])
        for number, own in enumerate(windows):
            for held in own:
                types = np.array([entity_type for *_, entity_type in held.entities], object)
                names, types = np.unique(types, return_inverse=True)
                words = by_window[starts[number] + held.window].unflatten(0, (-1, 2))
                pairs = pair_logits(words, held.first, held.last, types, batch)
                possible = self.constraints.possible(names.tolist(), types)
                yield Scored(number, held.entities, pairs.to(logits.dtype), possible)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        passages = _passages(batch)
        windows = [passage.holding(passage.entities) for passage in passages]
        total = logits[:0].sum()
        for scored in self._scored(logits, batch, windows):
            target = self._target(scored, passages[scored.example].links)
            wanted, counted = batch.tensor(np.stack([target, scored.possible])).to(logits.dtype)
            loss = binary_cross_entropy_with_logits(scored.logits, wanted, counted, reduction="sum")
            total = total + loss * batch.examples[scored.example].row_weight
        return total

    def _target(self, scored: Scored, links: Sequence[Link]) -> np.ndarray:
        """[heads, tails, labels]: which pairs of a window have which of the `links`."""
        places = {entity: place for place, entity in enumerate(scored.entities)}
        target = np.zeros_like(scored.possible)
        for head, tail, label in links:
            if head in places and tail in places and label in self.label_ids:
                target[places[head], places[tail], self.label_ids[label]] = True
        return target

    def disagreement(self, logits: Tensor, example: Example) -> float:
        """The highest probability that the model gives to the opposite of what the row says of a pair's link."""
        passage, highest = Passage.of(example.note), 0.0
        for scored in self._scored(logits, Batch([example]), [passage.holding(passage.entities)]):
            gaps = abs(scored.logits.sigmoid().numpy() * scored.possible - self._target(scored, passage.links))
            highest = max(highest, float(gaps.max()))
        return highest

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        """Adds the links that the earlier model finds, if they are of a type that this data lacks."""
        assert isinstance(earlier, Relations)
        passages, examples = _passages(batch), []
        found = earlier._links(logits, Batch(batch.examples), passages, [passage.entities for passage in passages])
        for example, passage, links in zip(batch.examples, passages, found, strict=True):
            added = [link for link in links if link.label in self.survey.inherited]
            examples.append(replace(example, note=passage._replace(links=[*passage.links, *added]).note))
        return Batch(examples).to(batch.device)

    # Predicting

    def _links(
        self, logits: Tensor, batch: Batch, passages: Sequence[Passage], entities: Sequence[Sequence[Span]]
    ) -> list[dict[Link, float]]:
        """For each example, the links between its `entities`, each with its highest probability in any window."""
        found: list[dict[Link, float]] = [{} for _ in passages]
        windows = [passage.holding(own) for passage, own in zip(passages, entities, strict=True)]
        for scored in self._scored(logits, batch, windows):
            scores, links = scored.logits.sigmoid().numpy(), found[scored.example]
            for head, tail, label in np.argwhere(scored.possible & (scores >= self.threshold)):
                link = Link(scored.entities[head], scored.entities[tail], self.labels[label])
                links[link] = max(links.get(link, 0.0), float(scores[head, tail, label]))
        return found

    def _hosts_entities(self, logits: Tensor, batch: Batch, passages: Sequence[Passage]) -> list[dict[Span, float]]:
        """What `predict` gives for the host, likeliest first. Its outputs follow this task's own in `logits`."""
        assert self.host is not None
        rows = [Row((split_at_spaces(passage.text), None), "", 0) for passage in passages]
        hosts = Batch(self.host.encode(rows))
        if not hosts.same_tokens(batch):
            raise self.error("joins", f"{self.host.name} has its own way to tokenise, so they cannot share a pass.")
        decoded = self.host.decode(logits[np.searchsorted(batch.picks, hosts.picks), self.outputs :], hosts)
        found = [self.host.result(row, [each])["entities"] for row, each in zip(rows, decoded, strict=True)]
        return [{as_span(each): each["score"] for each in sorted(own, key=lambda e: -e["score"])} for own in found]

    def decode(self, logits: Tensor, batch: Batch) -> list[dict[str, Any]]:
        passages = _passages(batch)
        entities: list[Any] = [passage.entities for passage in passages]
        if self.host:
            entities = self._hosts_entities(logits, batch, passages)
        results, found = [], self._links(logits, batch, passages, list(map(list, entities)))
        for passage, own, links in zip(passages, entities, found, strict=True):
            relations: list[dict[str, Any]] = []
            for link in sorted(links):
                relations.append(passage.described(link) | {"score": links[link]})
                if self.host:
                    relations[-1]["head"]["score"], relations[-1]["tail"]["score"] = own[link.head], own[link.tail]
            results.append(_result(relations))
        return results

    def without_low_scores(self, result: dict[str, Any], min_score: float) -> dict[str, Any]:
        """A link goes with either of its ends, as the host leaves those out."""
        kept = [
            link
            for link in result["relations"]
            if min(link["score"], link["head"].get("score", 1), link["tail"].get("score", 1)) >= min_score
        ]
        return result | _result(kept)

    def empty_result(self) -> dict[str, Any]:
        return super().empty_result() | {"relations": []}

    # Scoring

    def metrics(self) -> dict[str, Metric]:
        if self.spec.joins:
            return {"f1": LinkF1("predicted"), "f1_given": LinkF1("given")}
        return {"f1": LinkF1("predicted")}

    def metric_inputs(self, logits: Tensor, batch: Batch) -> tuple[dict[str, list[set[Link]]]]:
        passages = _passages(batch)
        given = self._links(logits, batch, passages, [passage.entities for passage in passages])
        sides = {"true": [set(passage.links) for passage in passages], "given": list(map(set, given))}
        if not self.host:
            return (sides | {"predicted": sides["given"]},)
        return (sides | {"predicted": [set(as_links(each["prediction"])) for each in self.decode(logits, batch)]},)

    def note_on_scores(self) -> str | None:
        if not self.host:
            return None
        return f"{self.name}: f1 is end to end, with what {self.host.name} finds. f1_given has the file's entities."

    def truth(self, example: Example) -> list[dict[str, Any]]:
        passage = Passage.of(example.note)
        return [passage.described(link) for link in sorted(passage.links)]

    def explainer(self) -> Explainer:
        return LinkExplainer(self)


def _passages(batch: Batch) -> list[Passage]:
    return [Passage.of(example.note) for example in batch.examples]


def _result(relations: list[dict[str, Any]]) -> dict[str, Any]:
    def unscored(part: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in part.items() if key != "score"}

    prediction = [unscored(link) | {end: unscored(link[end]) for end in ("head", "tail")} for link in relations]
    return {"prediction": prediction, "score": [link["score"] for link in relations], "relations": relations}
