"""The table before training: what each task brings, and how much of the run it gets."""

from lockstep.data.prepare import Splits
from lockstep.mixing import Plan
from lockstep.model.selection import task_of
from lockstep.report.terminal import show_table


def show_overview(splits: Splits, plan: Plan) -> None:
    steps = plan.counts(plan.steps)
    rows = [
        [
            name,
            feed.task.spec.kind + (" (stream)" if feed.rows.streaming else ""),
            f"{len(feed):,}",
            f"{feed.survey.skipped:,}",
            f"{sum(len(each) for key, each in splits['val'].items() if task_of(key) == name):,}",
            len(feed.task.labels) or "",
            f"{steps[name] / plan.steps:.1%}",
            f"{steps[name] / plan.batches(name):.2f}",
            f"{'~' if feed.rows.streaming else ''}{feed.truncated:.1%}",
        ]
        for name, feed in splits["train"].items()
    ]
    columns = ["task", "kind", "rows", "skipped", "val", "labels", "steps", "passes", "truncated"]
    show_table(f"{plan.steps:,} steps, {plan.epoch_steps:,} to an epoch", columns, rows, text_columns=2)
