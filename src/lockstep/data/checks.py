"""Checks of data that is readable, but may not teach or measure what its owner thinks.

`doctor` lists all the verdicts. `train` shows those that are not "ok", and stops at a grave doubt.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, runtime_checkable

from lockstep.data.doc_set import DocSet
from lockstep.data.doubts import doubts_about_feed
from lockstep.data.feeds import StreamFeed, TaskFeed
from lockstep.data.groups import grouped_by
from lockstep.errors import suggest
from lockstep.readers.base import LEFT_OUT
from lockstep.readers.formats import has_table
from lockstep.tasks.base import Task
from lockstep.tasks.labels import MAX_NAMED, Survey, label_counts, named_labels, refuse_unknown_labels
from lockstep.tasks.long_inputs import ReadsInWindows, check_long_input

if TYPE_CHECKING:
    from lockstep.data.prepare import Splits

OVERLAP_FAULT = 0.2  # share of a validation or test set
RARE_LABEL = 3


class Verdict(NamedTuple):
    level: Literal["ok", "warning", "FAULT"]
    subject: str
    finding: str


@runtime_checkable
class ChecksSets(Protocol):
    def check_set(self, found: Survey) -> list[str]:
        """Refuse a set, or return warnings. Outside training, this replaces the check for unknown labels."""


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
        doubts = doubts_about_feed(feed)
        for doubt in doubts:
            yield Verdict("FAULT" if doubt.grave else "warning", f"{name}: {doubt.subject}", doubt.finding)
        if any(doubt.grave for doubt in doubts):
            continue  # the other checks would only report its effects
        if feed.task.labels and feed.survey.counts:
            yield _labels(feed)
        yield from _unused_skip_labels(feed.task, splits)
        yield from _cut_rows(name, "train", feed) or [Verdict("ok", f"{name}: truncation", "no training row is cut")]
        for split in ("val", "test"):
            for key, held in splits[split].items():
                if held.task is feed.task:
                    yield from _cut_rows(key, split, held)
                    yield _overlap(key, split, held)
        validated = [held for held in splits["val"].values() if held.task is feed.task]
        if any(held.docs.is_share for held in validated):
            yield from _lacking_labels(name, feed, validated)


def check_data(splits: "Splits") -> None:
    """Refuse to start training on data that has a grave doubt."""
    for name, feed in splits["train"].items():
        check_long_input(feed.task, next(iter(feed.docs)))
        if grave := [doubt for doubt in doubts_about_feed(feed) if doubt.grave]:
            override = f"To train on it as it is, set tasks.{name}.accept_doubts: true."
            raise feed.task.error("train", f"{grave[0].finding} {override}")


def _unused_skip_labels(task: Task, splits: "Splits") -> Iterator[Verdict]:
    surveys = [feed.survey for feeds in splits.values() for feed in feeds.values() if feed.task is task]
    if task.spec.skip_labels and not any(
        each.skipped or LEFT_OUT in each.remarks or set(each.rows_per_target) - {each.rows} for each in surveys
    ):
        hint = suggest(task.spec.skip_labels[0], task.labels) if task.labels else ""
        finding = f"no row has {named_labels(task.spec.skip_labels)}, so nothing is skipped. {hint}"
        yield Verdict("warning", f"{task.name}: skip_labels", finding.strip(" ."))


def _labels(feed: TaskFeed) -> Verdict:
    task = feed.task
    subject, counts = f"{task.name}: labels", dict(zip(task.labels, label_counts(task), strict=True))
    for part in feed.parts[1:]:  # such as the rows that an update rehearses
        counts = {label: count + part.survey.counts.get(label, 0) for label, count in counts.items()}
    in_use = {*task.survey.counts, *(task.spec.labels or ())}  # a kind may add labels of its own
    if rare := [label for label, count in counts.items() if count < RARE_LABEL and label in in_use]:
        return Verdict("warning", subject, f"under {RARE_LABEL} rows have {named_labels(rare)}")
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


def _lacking_labels(name: str, train: TaskFeed, held: list[TaskFeed]) -> Iterator[Verdict]:
    """Name the labels that one side of a holdout lacks."""
    in_use = [label for label, count in train.task.survey.counts.items() if count]
    subject = f"{name}: val"
    if labels := [label for label in in_use if not any(each.survey.counts.get(label) for each in held)]:
        yield Verdict("warning", subject, f"no held-out row has {named_labels(labels)}, so the scores leave that out")
    if labels := [label for label in in_use if not train.survey.counts.get(label)]:
        yield Verdict("warning", subject, f"only held-out rows have {named_labels(labels)}, so that is not learnt")


def _overlap(name: str, split: str, held: TaskFeed) -> Verdict:
    subject, seen = f"{name}: {split} overlap", len(held.shared)
    finding = f"{seen:,} of {len(held):,} rows have a {grouped_by(held.task)} that the model is trained on"
    if seen > OVERLAP_FAULT * len(held):
        return Verdict("FAULT", subject, f"{finding}, so the score flatters the model")
    return Verdict("warning" if seen else "ok", subject, finding)
