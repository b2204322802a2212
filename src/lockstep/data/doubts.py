"""Signs that training data was read as something that its owner cannot have meant. A grave doubt stops a run."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import Protocol, runtime_checkable

from lockstep import registry
from lockstep.data.feeds import TaskFeed
from lockstep.data.groups import strata_of
from lockstep.doc import Doc
from lockstep.readers.columns import SAMPLE_ROWS
from lockstep.readers.formats import has_table
from lockstep.readers.labels import LabelReader
from lockstep.tasks.base import Task
from lockstep.tasks.labels import ENOUGH_ROWS, MISSING, Doubt, folded, named_labels, surveyed_rows

SORTED = 0.15  # on a scale from a shuffled stream's buffers to buffers of one label each
LABELS_PER_ROW = 0.8
MOST_HEADERS = 4  # labels in the further rows of a header
SOME_UNKNOWN, MANY_UNKNOWN = 0.05, 0.3  # shares of the tokens, for a warning and for a stop


@runtime_checkable
class HasDoubts(Protocol):
    def doubts(self) -> list[Doubt]:
        """What else looks wrong in the survey of the training data."""


@runtime_checkable
class DoubtsItsReading(Protocol):
    def doubts_about(self, task: Task) -> Iterable[Doubt]:
        """A reader's own doubts, whichever kind uses it."""


def doubts_about(task: Task) -> list[Doubt]:
    """Those that follow from its survey, so a saved task has them too."""
    reader = task.reader(task.spec)
    doubts = task.doubts() if isinstance(task, HasDoubts) else []
    if isinstance(reader, LabelReader):
        doubts += _about_labels(task)
    if isinstance(reader, DoubtsItsReading):
        doubts += reader.doubts_about(task)
    if reader.annotation != "values":
        doubts += _about_spellings(task)
    if kept := [label for label in task.spec.skip_labels or () if task.survey.counts.get(label)]:
        finding = f"`skip_labels` cannot leave out {named_labels(kept)}, since every word needs a tag"
        doubts.append(Doubt("labels", f"{finding}. Name an entity's type, as in MISC for B-MISC.", grave=True))
    return doubts


def doubts_about_feed(feed: TaskFeed) -> list[Doubt]:
    """Those about its task, and those that only its rows show. Under `accept_doubts` none is grave."""
    task, doubts = feed.task, [*_about_first_rows(feed), *doubts_about(feed.task), *_about_unknown_tokens(feed)]
    doubts += [doubt for hook in registry.all_of("hooks", "doubts") for doubt in hook(feed)]
    if feed.is_sorted:
        finding = f"the stream is sorted by label, and only {task.spec.shuffle_buffer:,} rows are shuffled at a time"
        remedy = f"Shuffle the file, or set tasks.{task.name}.streaming: false or `shuffle_buffer: {len(feed)}`"
        doubts.append(Doubt("order", f"{finding}, so the model would forget each label in turn. {remedy}.", grave=True))
    return [doubt._replace(grave=False) for doubt in doubts] if task.spec.accept_doubts else doubts


def _about_first_rows(feed: TaskFeed) -> Iterator[Doubt]:
    """Further rows of a header would become classes. They come first, and have labels that no other row has."""
    task, docs, counts = feed.task, feed.docs, feed.task.survey.counts
    if task.spec.labels or not isinstance(docs.reader, LabelReader) or task.survey.rows < 2 * ENOUGH_ROWS:
        return
    first = list(takewhile(lambda label: counts[label] == 1 and label in task.survey.first_seen, counts))
    others = [label for label in counts if label not in first]
    if not (0 < len(first) <= MOST_HEADERS and others and has_table(docs.source, docs.reader.request)):
        return
    count, where = len({task.survey.first_seen[label] for label in first}), task.survey.first_seen[first[0]]
    # A survey's question is a sentence, and a rare class looks like the other classes.
    is_question = any(" " in label and len(label) > 2 * max(map(len, others)) for label in first)
    yield Doubt(
        "labels",
        f"only the first row ({where}) has the label {first[0][:80]!r}. If it is part of the header, set "
        f"tasks.{task.name}.skip_rows: {task.spec.skip_rows + count}. If it is a class, list it in `labels`.",
        grave=is_question,
    )


def _about_unknown_tokens(feed: TaskFeed) -> Iterator[Doubt]:
    """An encoder reads a script that its vocabulary lacks as a run of one token. No vocabulary lacks ASCII."""
    tokenizer, docs, step = feed.task.tokenizer, feed.docs, max(1, feed.survey.rows // SAMPLE_ROWS)
    sample = islice(docs, SAMPLE_ROWS) if docs.table is None else (docs[at] for at in range(0, len(docs.rows), step))
    parts = (chain(doc.texts, (each.text for each in (doc.candidates or [])[:2])) for doc in sample)
    texts = [text[:1000] for text in chain.from_iterable(parts)]
    if all(map(str.isascii, texts)):
        return
    pieces, token = tokenizer.pieces(texts), tokenizer.pretrained.unk_token
    unknown = sum(ids.count(tokenizer.unknown) for ids, text in zip(pieces, texts, strict=True) if not text.isascii())
    if token and (share := unknown / max(1, sum(map(len, pieces)))) >= SOME_UNKNOWN:
        finding = f"{share:.0%} of the tokens are {token}, since the encoder's vocabulary lacks their characters"
        remedy = (
            "Set model.encoder to one for this language, or to a multilingual one such as FacebookAI/xlm-roberta-base"
        )
        yield Doubt("tokens", f"{finding}. {remedy}.", grave=share >= MANY_UNKNOWN)


def _about_spellings(task: Task) -> Iterator[Doubt]:
    """Reading merges such labels where a cell is a name or a list of names. Tags and columns are left to the user."""
    spellings: dict[str, str] = {}
    for label in () if task.spec.labels else task.labels:
        if (other := spellings.setdefault(folded(label), label)) != label:
            finding = f"the labels {other[:80]!r} and {label[:80]!r} differ only in case or spacing"
            yield Doubt("labels", f"{finding}. Spell them alike, or list both in tasks.{task.name}.labels.", grave=True)
            return


def _about_labels(task: Task) -> Iterator[Doubt]:
    key, rows, counts = f"tasks.{task.name}", surveyed_rows(task.spec, task.survey), task.survey.counts
    unlisted = [label for label in counts if label not in (task.spec.labels or ())]
    if missing := [label for label in unlisted if MISSING.fullmatch(label)]:
        yield Doubt(
            "labels",
            f"{sum(counts[label] for label in missing):,} rows have the label {' or '.join(map(repr, missing))}. "
            f"If that means unlabelled, set {key}.skip_labels: {missing}. If it is a class, list it in `labels`.",
        )
    if rows >= ENOUGH_ROWS and len(unlisted) > LABELS_PER_ROW * rows and sum(counts.values()) < 1.5 * len(counts):
        finding = f"{len(counts):,} labels in {rows:,} rows, so nearly every row has its own"
        yield Doubt("labels", f"{finding}. Check {key}.label, or for numbers set `kind: regression`.", grave=True)


def is_sorted(task: Task, docs: Iterable[Doc]) -> bool:
    """Whether two rows of one shuffle buffer have the same label far more often than any two rows of the stream."""
    labels = map(frozenset, map(strata_of(task), docs))
    overall: Counter[frozenset[str]] = Counter()
    within, pairs = 0.0, 0
    while buffer := Counter(islice(labels, task.spec.shuffle_buffer)):
        overall += buffer
        within += buffer.total() * _agreement(buffer)
        pairs += buffer.total() * (buffer.total() - 1) // 2
    within, chance = within / overall.total(), _agreement(overall)
    if chance == 1:  # only a stream's start is read, if it states its length
        return bool(task.spec.rows) and task.reader(task.spec).annotation == "label"
    noise = 3 / max(1, pairs) ** 0.5
    # With many labels, a buffer that has a few of them is far from having one.
    return (within - chance) / (1 - chance) > SORTED + noise or within > 2 * chance + noise


def _agreement(counts: Counter[frozenset[str]]) -> float:
    """The chance that two different rows have the same label."""
    rows = counts.total()
    return sum(count * (count - 1) for count in counts.values()) / max(1, rows * (rows - 1))
