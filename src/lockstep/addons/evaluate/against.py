"""`evaluate against=A`: score another model on the same rows, and say whether the difference is more than noise."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.addons.analysis.differences import COLUMNS, Comparison, Difference, can_compare
from lockstep.addons.saved_runs.folders import find_model_or_export
from lockstep.addons.saved_runs.network import network_on_all_ranks
from lockstep.addons.saved_runs.recorded import recorded_settings
from lockstep.addons.saved_runs.saved import SavedSettings
from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import Preparer, Splits
from lockstep.data.seen import seen_rows
from lockstep.distributed.layout import Layout
from lockstep.errors import InputError
from lockstep.model.inference import AnyNetwork
from lockstep.scoring import Scorer
from lockstep.storage.manifest import check_imports, import_paths, read_manifest
from lockstep.terminal import show_table

log = logging.getLogger(__name__)

SHOWN_ROWS, SHOWN_CHARACTERS = 5, 60
NOISE = "An interval that includes 0 is noise: other rows of the same kind could reverse the change."


class Rival:
    """The model in the folder `against`, opened on every rank as `network` was. It must share a task with that."""

    def __init__(self, settings: SavedSettings, against: Path, network: AnyNetwork, layout: Layout) -> None:
        try:
            folder = find_model_or_export(against)
        except InputError as error:
            raise InputError(f"against: {error}") from None
        check_imports(import_paths(read_manifest(folder)), against, settings.trust_code)
        recorded = recorded_settings(folder)
        self.path, self.folder, self.root = against, folder, recorded["data"].get("root", settings.data.root)
        own_keys = {"run_dir": against, "tasks": recorded["tasks"]}
        self.network = network_on_all_ranks(settings.model_validate(settings.model_dump() | own_keys), layout)
        self.tasks = [name for name in settings.tasks if can_compare(network.tasks[name], self.network.tasks.get(name))]
        if not self.tasks:
            raise InputError(
                f"against: the models have no task with the same name, kind and inputs. {against} has "
                f"{', '.join(self.network.tasks)}, and {settings.run_dir} has {', '.join(settings.tasks)}."
            )
        if others := [name for name in settings.tasks if name not in self.tasks]:
            log.info(f"{against} has no task like {', '.join(others)}, so that is not compared.")

    def compare(
        self, scorer: Scorer, splits: Splits, scores: dict[str, Any], tables: Path, preparer: Preparer
    ) -> dict[str, Any]:
        """Show the differences from the model that `scorer` has scored, and return their part of the output."""
        comparison = Comparison(scorer, scores, tables, replace(scorer, network=self.network), preparer)
        found: dict[tuple[str, str], Difference] = {}
        seen = scorer.ranks.on_rank_zero(lambda: self._seen_rows(splits, preparer))
        for split, feeds in splits.items():
            for name, feed in feeds.items():
                if feed.task.name not in self.tasks:
                    continue
                unfair = seen.get((split, name), frozenset())
                self._explain_rows(name, feed, unfair)
                if difference := comparison.on(split, name, feed, unfair):
                    found[split, name] = difference
        if not found:
            raise InputError("against: no row is left to compare on. Give a test set that neither model has seen.")
        self._show(found)
        output: dict[str, Any] = {"differences": defaultdict(dict), "changed_rows": defaultdict(dict)}
        for (split, name), difference in found.items():
            output["differences"][split][name] = difference.changes
            output["changed_rows"][split][name] = difference.listed
        return output

    def _seen_rows(self, splits: Splits, preparer: Preparer) -> dict[tuple[str, str], frozenset[int]]:
        """For each validation and test set, the rows that either model has trained on."""
        seen = replace(preparer, root=Path(self.root)).seen_by(self.folder, self.network.tasks.values())
        return {
            (split, name): feed.shared | seen_rows(feed.task, feed.docs, seen, preparer.cache)
            for split in splits.keys() - {"train"}
            for name, feed in splits[split].items()
        }

    def _explain_rows(self, name: str, feed: TaskFeed, unfair: frozenset[int]) -> None:
        if unfair:
            log.warning(
                f"{name}: a model has trained on {len(unfair):,} of the {len(feed):,} rows. They are not compared."
            )
        own, other = feed.task.labels, self.network.tasks[feed.task.name].labels
        counts = feed.survey.counts.items()
        if lacking := {label: n for label, n in counts if n and own.knows(label) and not other.knows(own.name(label))}:
            log.warning(
                f"{name}: {self.path} lacks {len(lacking):,} of the labels, such as {own.name(min(lacking))[:80]!r}. "
                f"Their {sum(lacking.values()):,} cases in this set count as wrong for it."
            )

    def _show(self, found: dict[tuple[str, str], Difference]) -> None:
        rows = [
            [name, split, each.task.metric, f"{each.after['examples']:,}", *each.cells()]
            for (split, name), each in found.items()
        ]
        show_table(f"Change from {self.path}", ["task", "split", "score", "examples", *COLUMNS], rows, text_columns=3)
        if any(each.verdict == "within noise" for each in found.values()):
            log.info(NOISE)
        for (_, name), each in found.items():
            if each.counts["fixed"] or each.counts["broken"]:
                title = f"{name}: {each.counts['fixed']:,} rows were fixed, and {each.counts['broken']:,} broken"
                columns = ["line", "text", "truth", "before", "after"]
                rows = [
                    [change, *(_short((row | row.get("in_words", {}))[column]) for column in columns)]
                    for change, listed in each.listed.items()
                    for row in listed[:SHOWN_ROWS]
                ]
                show_table(title, ["", *columns], rows, text_columns=len(columns) + 1)


def _short(value: Any) -> str:
    text = " ".join((" ".join(map(str, value)) if isinstance(value, list) else str(value)).split())
    return text if len(text) <= SHOWN_CHARACTERS else text[: SHOWN_CHARACTERS - 1] + "…"
