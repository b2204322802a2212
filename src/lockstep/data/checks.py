"""Checks of data that is readable, but may not teach or measure what its owner thinks.

`doctor` lists all the verdicts. `train` shows those that are not "ok", and stops at a grave doubt.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, runtime_checkable

from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import StreamFeed, TaskFeed
from lockstep.data.groups import grouped_by, strata_of
from lockstep.doc import Doc
from lockstep.errors import suggest
from lockstep.readers.base import LEFT_OUT
from lockstep.readers.columns import SAMPLE_ROWS
from lockstep.readers.formats import has_table
from lockstep.readers.labels import LabelReader
from lockstep.tasks.base import Task
from lockstep.tasks.labels import (
    ENOUGH_ROWS,
    MISSING,
    Doubt,
    Survey,
    folded,
    label_counts,
    refuse_unknown_labels,
    surveyed_rows,
)
from lockstep.tasks.long_inputs import ReadsInWindows, check_long_input

if TYPE_CHECKING:
    from lockstep.data.prepare import Splits

OVERLAP_FAULT = 0.2  # share of a validation or test set
RARE_LABEL = 3
MAX_NAMED = 5
SORTED = 0.15  # on a scale from a shuffled stream's buffers to buffers of one label each
LABELS_PER_ROW = 0.8
MOST_HEADERS = 4  # labels in the further rows of a header
SOME_UNKNOWN, MANY_UNKNOWN = 0.05, 0.3  # shares of the tokens, for a warning and for a stop


class Verdict(NamedTuple):
    level: Literal["ok", "warning", "FAULT"]
    subject: str
    finding: str


@runtime_checkable
class ChecksSets(Protocol):
    def check_set(self, found: Survey) -> list[str]:
        """Refuse a set, or return warnings. Outside training, this replaces the check for unknown labels."""


@runtime_checkable
class HasDoubts(Protocol):
    def doubts(self) -> list[Doubt]:
        """What else looks wrong in the survey of the training data."""


@runtime_checkable
class DoubtsItsReading(Protocol):
    def doubts_about(self, task: Task) -> Iterable[Doubt]:
        """A reader's own doubts, whichever kind uses it."""


@runtime_checkable
class ExplainsCuts(Protocol):
    def note_on_cut_rows(self) -> str:
        """What the rows lose whose examples are `truncated`, and the remedy. It follows "3 of 80 train rows"."""


def check_set(task: Task, docs: DocSet, survey: Survey, is_training: bool) -> Iterator[str]:
    """Refuse a set that does not fit its task. Yields warnings about its labels, and about skipped or mended rows."""
    found = task.survey if is_training else survey
    if is_training or not isinstance(task, ChecksSets):
        refuse_unknown_labels(task, found)
    if isinstance(task, ChecksSets):
        yield from task.check_set(found)[:MAX_NAMED]
    if docs.is_share:  # what is skipped or mended is said once, of the whole file
        survey = task.survey if is_training else Survey()
    elif task.spec.skip_rows and not is_training and has_table(docs.source, docs.reader.request):
        yield f"{task.name} skips {task.spec.skip_rows} rows below the header of {docs.source} too, by `skip_rows`."
    if unlabelled := survey.skipped - sum(survey.skipped_for.values()):
        yield f"{task.name} skips {unlabelled:,} rows of {docs.source} that have {docs.reader.skipped_when}."
    for reason, count in survey.skipped_for.items():
        yield f"{task.name} skips {count:,} rows that have {reason}.{_the_first(survey, reason)}"
    for remark, count in survey.remarks.items():
        yield f"{task.name}: {count:,} of {survey.rows:,} rows {remark}.{_the_first(survey, remark)}"


def _the_first(survey: Survey, key: str) -> str:
    """A saved model's survey has no files and lines."""
    return f" The first: {survey.first_seen[key]}." if key in survey.first_seen else ""


def inspect_data(splits: "Splits") -> Iterator[Verdict]:
    """A verdict on each task's labels, truncation, and overlap between training and held-out rows."""
    for name, feed in splits["train"].items():
        check_long_input(feed.task, next(iter(feed.docs)))
        doubts = _doubts(feed)
        for doubt in doubts:
            yield Verdict("FAULT" if doubt.grave else "warning", f"{name}: {doubt.subject}", doubt.finding)
        if any(doubt.grave for doubt in doubts):
            continue  # the other checks would only report its effects
        if feed.task.labels and feed.survey.counts:
            yield _labels(feed.task)
        yield from _unused_skip_labels(feed.task, splits)
        yield from _cut_rows(name, "train", feed) or [Verdict("ok", f"{name}: truncation", "no training row is cut")]
        for split in ("val", "test"):
            for key, held in splits[split].items():
                if held.task is feed.task:
                    yield from _cut_rows(key, split, held)
                    yield _overlap(key, split, held)
                    if held.docs.is_share:
                        yield from _lacking_labels(name, feed, held)


def check_data(splits: "Splits") -> None:
    """Refuse to start training on data that has a grave doubt."""
    for name, feed in splits["train"].items():
        check_long_input(feed.task, next(iter(feed.docs)))
        if grave := [doubt for doubt in _doubts(feed) if doubt.grave]:
            override = f"To train on it as it is, set tasks.{name}.accept_doubts: true."
            raise feed.task.error("train", f"{grave[0].finding} {override}")


def _doubts(feed: TaskFeed) -> list[Doubt]:
    task, doubts = feed.task, [*_about_first_rows(feed), *doubts_about(feed.task), *_about_unknown_tokens(feed)]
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


def _unused_skip_labels(task: Task, splits: "Splits") -> Iterator[Verdict]:
    surveys = [feed.survey for feeds in splits.values() for feed in feeds.values() if feed.task is task]
    if task.spec.skip_labels and not any(
        each.skipped or LEFT_OUT in each.remarks or set(each.rows_per_target) - {each.rows} for each in surveys
    ):
        hint = suggest(task.spec.skip_labels[0], task.labels) if task.labels else ""
        finding = f"no row has {_named(task.spec.skip_labels)}, so nothing is skipped. {hint}"
        yield Verdict("warning", f"{task.name}: skip_labels", finding.strip(" ."))


def doubts_about(task: Task) -> list[Doubt]:
    """Signs that the training data was read as something that its owner cannot have meant."""
    reader = task.reader(task.spec)
    doubts = task.doubts() if isinstance(task, HasDoubts) else []
    if isinstance(reader, LabelReader):
        doubts += _about_labels(task)
    if isinstance(reader, DoubtsItsReading):
        doubts += reader.doubts_about(task)
    if reader.annotation != "values":
        doubts += _about_spellings(task)
    if kept := [label for label in task.spec.skip_labels or () if task.survey.counts.get(label)]:
        finding = f"`skip_labels` cannot leave out {_named(kept)}, since every word needs a tag"
        doubts.append(Doubt("labels", f"{finding}. Name an entity's type, as in MISC for B-MISC.", grave=True))
    return doubts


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


def _labels(task: Task) -> Verdict:
    subject, counts = f"{task.name}: labels", dict(zip(task.labels, label_counts(task), strict=True))
    in_use = {*task.survey.counts, *(task.spec.labels or ())}  # a kind may add labels of its own
    if rare := [label for label, count in counts.items() if count < RARE_LABEL and label in in_use]:
        return Verdict("warning", subject, f"under {RARE_LABEL} rows have {_named(rare)}")
    commonest = max(counts.values()) / max(1, sum(counts.values()))
    return Verdict("ok", subject, f"{len(counts)} labels; the commonest has {commonest:.0%}")


def _cut_rows(name: str, split: str, feed: TaskFeed) -> list[Verdict]:
    if not (share := feed.truncated):
        return []
    task, about = feed.task, "about " if isinstance(feed, StreamFeed) else ""
    if isinstance(task, ExplainsCuts):
        note = task.note_on_cut_rows()
    elif isinstance(task, ReadsInWindows):
        note = f"are cut to fit {task.max_length} tokens. To read them whole, set tasks.{task.name}.truncate=false."
    else:
        note = f"are cut to fit {task.max_length} tokens. To cut fewer, raise tasks.{task.name}.max_length."
    finding = f"{about}{round(share * len(feed)):,} of {len(feed):,} {split} rows {note}"
    return [Verdict("warning", f"{name}: truncation", finding)]


def _lacking_labels(name: str, train: TaskFeed, held: TaskFeed) -> Iterator[Verdict]:
    """Name the labels that one side of a holdout lacks."""
    in_use = [label for label, count in train.task.survey.counts.items() if count]
    if labels := [label for label in in_use if not held.survey.counts.get(label)]:
        yield Verdict("warning", f"{name}: val", f"no held-out row has {_named(labels)}, so the scores leave that out")
    if labels := [label for label in in_use if not train.survey.counts.get(label)]:
        yield Verdict("warning", f"{name}: val", f"only held-out rows have {_named(labels)}, so that is not learnt")


def _named(labels: list[str]) -> str:
    more = f" or {len(labels) - MAX_NAMED:,} more" if len(labels) > MAX_NAMED else ""
    return f"the label {' or '.join(repr(label[:80]) for label in labels[:MAX_NAMED])}{more}"


def _overlap(name: str, split: str, held: TaskFeed) -> Verdict:
    subject, seen = f"{name}: {split} overlap", len(held.shared)
    finding = f"{seen:,} of {len(held):,} rows have a {grouped_by(held.task)} that the model is trained on"
    if seen > OVERLAP_FAULT * len(held):
        return Verdict("FAULT", subject, f"{finding}, so the score flatters the model")
    return Verdict("warning" if seen else "ok", subject, finding)
