"""The report as a feature: it writes the page when a run has been scored."""

from lockstep.feature import Feature, ScoredRun


class Report(Feature):
    def finish(self, run: ScoredRun) -> None:
        def write() -> None:
            from lockstep.addons.report.page import (
                write_report,  # matplotlib is slow to import, and only rank 0 needs it
            )

            write_report(run.dir, run.metrics, {split: run.data.splits[split] for split in ("val", "test")}, run)

        run.scorer.ranks.on_rank_zero(write)
