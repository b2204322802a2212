"""`folds=K`: a run for each fold, scores from the model that did not train on each row, and a model of all rows."""

import gc
import heapq
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import registry, training
from lockstep.addons.analysis.explainer import explainer_of
from lockstep.addons.analysis.statistics import Tally
from lockstep.addons.analysis.summary import summary
from lockstep.addons.analysis.table import PREDICTIONS, Table
from lockstep.addons.analysis.usable_docs import text_key
from lockstep.addons.folds.dealing import folder_of, held_out_by
from lockstep.addons.folds.last_model import LastModel
from lockstep.addons.folds.settings import FoldKeys
from lockstep.addons.tables.writing import Record, SpooledTable, write_delimited
from lockstep.callbacks import RunFolder
from lockstep.callbacks.run_folder import begun_run
from lockstep.data.checks import check_data
from lockstep.data.feeds import StreamFeed, TaskFeed
from lockstep.distributed.layout import Layout
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.files import replacing, write_text
from lockstep.row_mask import RowMask
from lockstep.score_table import ScoreTable
from lockstep.scoring import as_scores
from lockstep.seeds import seed_for
from lockstep.settings import Settings
from lockstep.storage.run_folder import Run

log = logging.getLogger(__name__)

SUSPECTS = "suspects.csv"
MAX_SUSPECTS = 100_000  # of a task
SUSPECT_COLUMNS = ("task", "file", "line", "text", "label", "suggestion", "score")


def cross_validate(settings: Settings, layout: Layout, run_dir: Path) -> bool:
    """Run every fold, unless `settings` choose one. Returns whether it has."""
    keys = FoldKeys.of(settings)
    if keys.fold is not None or not keys.folds:
        return False
    _train_folds(settings, layout, run_dir, keys.folds)
    return True


def _train_folds(settings: Settings, layout: Layout, run_dir: Path, folds: int) -> None:
    """Train, or continue training, every fold as one rank of `layout`. Finished folds are left as they are."""
    ranks = Ranks(layout.rank, layout.world_size)
    if settings.ckpt_path:
        raise InputError("ckpt_path: it is of one fold. To continue `folds`, repeat the command with its run_dir.")
    folder, feeds = _checked(settings, layout, run_dir)
    try:
        if folder.claim(ranks):
            log.info(f"The run in {run_dir} has finished, and is left as it is.")
            if not (run_dir / "model").exists():
                log.info("It has no model of all rows. To add one, delete its metrics.json and repeat the command.")
            tasks = {name: feed.task for name, feed in feeds.items()}
            return ranks.on_rank_zero(lambda: ScoreTable(Run(run_dir).metrics, tasks).show())
        ranks.on_rank_zero(lambda: write_text(run_dir / "config.yaml", folder.config or ""))
        if replaced := [name for name, spec in settings.tasks.items() if spec.val is not None]:
            log.info(f"The folds of `train` take the place of `val`, for {', '.join(replaced)}.")
        log.info("The folds set checkpoint.select=last: weights that were chosen on a fold would score too well on it.")
        runs = [Run(folder_of(run_dir, fold)) for fold in range(folds)]
        for fold, run in enumerate(runs):
            gc.collect()  # a Trainer refers to itself, and would keep the last fold's model on the device
            log.info(f"\nFold {fold}, of 0 to {folds - 1}")
            training.train(settings.changed(fold=fold, run_dir=run.dir), layout)
        pooled = ranks.on_rank_zero(lambda: _pool(run_dir, runs, feeds))
    finally:
        folder.release()
    gc.collect()
    log.info("\nThe model of all rows")
    settings, begun = _on_all_rows(settings, runs), ranks.on_every_rank(lambda: begun_run(run_dir))
    job = training.build_on_all_ranks(settings, layout, run_dir, begun, [LastModel(run_dir, runs, feeds, *pooled)])
    job.folder.identity, job.folder.config = folder.identity, folder.config  # the folder is the cross-validation's
    training.fit(replace(job, identity=folder.identity or {}), settings, layout, begun)


def _on_all_rows(settings: Settings, runs: list[Run]) -> Settings:
    """With nothing to stop early on, the model trains for as many epochs as the folds did on average."""
    if settings.early_stopping.patience:
        steps = round(sum(run.metrics["step"] for run in runs) / (len(runs) - 1))
        steps = min(steps, settings.trainer.max_steps or steps)
        settings = settings.changed(early_stopping={"patience": None}, trainer={"max_steps": steps})
    return settings.changed(folds=None, tasks={name: {"val": None, "split_by": None} for name in settings.tasks})


def _checked(settings: Settings, layout: Layout, run_dir: Path) -> tuple[RunFolder, dict[str, TaskFeed]]:
    """Build the first fold, which refuses bad input. Of that it keeps the folder's record, and each task's rows."""
    job = training.build_on_all_ranks(settings, layout, run_dir)
    Ranks(layout.rank, layout.world_size).on_rank_zero(lambda: check_data(job.splits))
    # The set of all rows is only read, so it is a stream, which is not tokenised.
    return job.folder, {
        name: StreamFeed(fold.task, replace(fold.docs, selected=None, is_share=False), fold.task.survey)
        for name, fold in job.splits["val"].items()
    }


def _pool(run_dir: Path, runs: list[Run], feeds: dict[str, TaskFeed]) -> tuple[dict[str, Any], list[Record]]:
    """Write the tables of all rows, and the suspects. Returns their part of `metrics.json`, and the suspects."""
    scores, suspects = {}, []
    for name, feed in feeds.items():
        table = Table(run_dir / PREDICTIONS, "val", name)
        with SpooledTable() as rows:
            rows.extend(_rows_of_all_folds(runs, feed))
            table.write(rows)
        scores[name] = _pooled_scores(table, feed, [run.metrics["val"][name] for run in runs])
        suspects += heapq.nlargest(MAX_SUSPECTS, _suspects(table, feed), key=itemgetter("score"))
    suspects.sort(key=itemgetter("score"), reverse=True)
    _write_suspects(run_dir / SUSPECTS, suspects)
    log.info(f"\n{SUSPECTS} lists {len(suspects):,} rows whose label may be wrong, the likeliest first.")
    sections = summary(run_dir / PREDICTIONS, {"val": feeds}, {"val": scores}, [feed.task for feed in feeds.values()])
    return {"val": scores, **sections}, suspects


def _rows_of_all_folds(runs: list[Run], feed: TaskFeed) -> Iterator[Record]:
    """In the order of the training file, each with its `fold`."""
    name, survey = feed.task.name, feed.task.survey
    held_out = np.stack([RowMask(held_out_by(run.dir)[name]).mask(survey.all_rows) for run in runs])
    if (held_out.sum(0) != 1).any():
        raise InputError(f"The folds in {runs[0].dir.parent} do not hold out each row once. Choose another run_dir.")
    folds = held_out.argmax(0)
    tables = [Table(run.dir / PREDICTIONS, "val", name).rows() for run in runs]
    for upgraded in registry.all_of("migrations", "scored rows"):  # an earlier release may have finished some folds
        tables = [upgraded(rows, feed.task) for rows in tables]
    labelled = (doc.meta.labelled for doc in feed.docs.with_unlabelled())
    for number, fold in enumerate(folds[np.fromiter(labelled, bool)].tolist()):
        yield next(tables[fold]) | {"row": number, "fold": fold}


def _pooled_scores(table: Table, feed: TaskFeed, by_fold: list[dict[str, Any]]) -> dict[str, Any]:
    """A score that the rows do not add up to is the mean of the folds' scores."""
    tally = Tally(feed.task, table.chunks("statistics"), np.fromiter(table.cells("fold"), int))
    scores = {}
    for name in tally.names:
        found = {fold: own[name] for fold, own in enumerate(by_fold) if own[name] is not None}
        if all(tally.gives(name, score, np.arange(len(by_fold)) == fold) for fold, score in found.items()):
            scores[name] = tally.score(name)
        else:
            scores[name] = float(np.average(list(found.values()), weights=tally.rows[list(found)]))
    return as_scores(len(table), scores)


def _suspects(table: Table, feed: TaskFeed) -> Iterator[Record]:
    """The rows that the model answers otherwise, and whose label is more likely wrong than right.

    Of the copies of a text that have one label, the first stands for all.
    """
    explainer, unlearnt, listed = explainer_of(feed.task), _labels_of_one_fold(table), set()
    for row, doc in zip(table.explained_rows(), feed.docs, strict=True):
        if (row.get("suspicion") or 0.0) <= 0.5 or unlearnt.intersection(row.get("missed", ())):
            continue
        label, suggestion = explainer.in_words(doc, row["truth"], row["prediction"])
        if (key := seed_for(text_key(feed.docs, doc), label)) not in listed:
            listed.add(key)
            place = feed.task.name, row["file"], doc.meta.line
            cells = (*place, explainer.text_of(doc), label, suggestion, row["suspicion"])
            yield dict(zip(SUSPECT_COLUMNS, cells, strict=True))


def _labels_of_one_fold(table: Table) -> set[str]:
    """The model that scores their rows has trained on none, so it cannot judge them."""
    folds: dict[str, set[int]] = defaultdict(set)
    for row, fold in zip(table.explained_rows(), table.cells("fold"), strict=True):
        for label in (*row.get("found", ()), *row.get("missed", ())):
            folds[label].add(fold)
    return {label for label, own in folds.items() if len(own) == 1}


def _write_suspects(path: Path, suspects: list[Record]) -> None:
    with SpooledTable(SUSPECT_COLUMNS) as table, replacing(path) as partial:
        table.extend(suspects)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            write_delimited(table, file, ",")
