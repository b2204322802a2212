"""The table after an update: each set's main score in the earlier model and in the new one, on the same rows."""

from dataclasses import replace
from pathlib import Path

from lockstep.evaluation.differences import COLUMNS, Comparison, can_compare
from lockstep.evaluation.selection import task_of
from lockstep.feature import ScoredRun
from lockstep.files import write_json
from lockstep.storage.run_folder import PREDICTIONS
from lockstep.storage.saved_model import load_network
from lockstep.terminal import figure, show_table


def show_changes(run: ScoredRun, folder: Path) -> None:
    """Score the model in `folder` on this run's validation and test sets, and write `before.json`."""
    network, ranks = run.scorer.network, run.scorer.ranks
    earlier = ranks.on_every_rank(lambda: load_network(folder)).to(network.device)
    earlier.encoder.pack()
    scorer = replace(run.scorer, network=earlier)
    comparison = Comparison(run.scorer, run.metrics, run.dir / PREDICTIONS, scorer, run.data.preparer)
    before, rows = {}, []
    for task in network.tasks.values():
        sets = [(split, name) for split in ("val", "test") for name in run.metrics[split] if task_of(name) == task.name]
        if not sets:
            rows.append([task.name, task.metric, "", "no validation data"])
        then = earlier.tasks.get(task.name)
        is_old = then and can_compare(task, then) and (task.labels == then.labels or task.survey.previous_task)
        for split, name in sets:
            title, after = name if split == "val" else f"{name} (test)", run.metrics[split][name]
            found = comparison.on(split, name, run.data.splits[split][name]) if is_old else None
            if found is None or found.after["examples"] != after["examples"]:
                rows.append([title, task.metric, "new", figure(after[task.metric])])
                title += ", old labels"
            if found:
                before[title] = found.before
                rows.append([title, task.metric, *found.cells()])
    ranks.on_rank_zero(lambda: write_json(run.dir / "before.json", before))
    columns = ["task", "score", *COLUMNS]
    ranks.on_rank_zero(lambda: show_table("Before and after this update", columns, rows, text_columns=2))
