"""What is shown before training: each task's size and share of the run, an example, and doubts about its data."""

import logging
from collections import defaultdict
from itertools import accumulate, islice, pairwise
from pathlib import Path

from lockstep.data.checks import inspect_data
from lockstep.data.feeds import TaskFeed
from lockstep.data.joint import advice_on_joins
from lockstep.data.loading import TrainingFeeds
from lockstep.data.prepare import Splits
from lockstep.mixing import Plan
from lockstep.scoring import task_of
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import TEXT_HEADS
from lockstep.terminal import show_table

log = logging.getLogger(__name__)

MAX_LINE = 200  # characters of an example
MAX_WINDOWS = 3


def show_overview(splits: Splits, plan: Plan, training_feeds: TrainingFeeds) -> None:
    """Log the table of tasks, each task's first example, and a warning for each doubt about its data."""
    steps = plan.counts(plan.steps)
    steps_of = {name: feed.task.spec.joins or name for name, feed in splits["train"].items()}
    steps_of |= {name: name for name in training_feeds}  # a kept task has steps of its own, whatever it joins
    rows = [
        [
            name,
            feed.task.spec.kind + (" (stream)" if feed.task.spec.streaming else ""),
            f"{len(feed):,}",
            f"{feed.survey.skipped:,}",
            f"{sum(len(each) for key, each in splits['val'].items() if task_of(key) == name):,}",
            len(feed.task.labels) or "",
            f"{steps[name] / plan.steps:.1%}" if steps_of[name] == name else f"with {steps_of[name]}",
            f"{steps[steps_of[name]] / plan.batches(steps_of[name]):.2f}",
            f"{'~' if feed.task.spec.streaming else ''}{feed.truncated:.1%}",
        ]
        for name, feed in splits["train"].items()
    ]
    columns = ["task", "kind", "rows", "skipped", "val", "labels", "steps", "passes", "truncated"]
    show_table(f"{plan.steps:,} steps, {plan.epoch_steps:,} to an epoch", columns, rows, text_columns=2)
    for feed in splits["train"].values():
        log.info(_example(feed))
    tasks_by_finding = defaultdict(list)  # tasks on one file would each say the same
    for verdict in inspect_data(splits):
        if verdict.level != "ok":
            name, _, topic = verdict.subject.partition(": ")
            tasks_by_finding[f"{topic}: {verdict.finding}"].append(name)
    for finding, names in tasks_by_finding.items():
        log.warning(f"{', '.join(names)}: {finding}")
    for message in advice_on_joins(splits["train"], training_feeds, plan.active):
        log.info(message)


def _example(feed: TaskFeed) -> str:
    """The first training row, as the model gets it."""
    task, doc = feed.task, next(iter(feed.docs))
    example = examples_of(task, [doc])[0]
    tokens = task.tokenizer.pretrained.convert_ids_to_tokens([int(token) for token in example.ids])
    lines: dict[str, str] = {"tokens": " ".join(map(str, tokens))}
    if task.head in TEXT_HEADS and len(example.lengths) > 1:  # a long text, or a query and its passages
        windows = enumerate(islice(pairwise(accumulate([0, *example.lengths])), MAX_WINDOWS))
        lines = {f"tokens {index}": " ".join(map(str, tokens[start:stop])) for index, (start, stop) in windows}
    lines |= task.label_lines(example, tokens)
    if task.spec.weight is not None:
        lines["weight"] = f"{doc.meta.weight:g}"
    shown = [f"  {key}: {text if len(text) <= MAX_LINE else text[:MAX_LINE] + '…'}" for key, text in lines.items()]
    return "\n".join([f"Example of {task.name} ({Path(doc.meta.file).name}, line {doc.meta.line}):", *shown])
