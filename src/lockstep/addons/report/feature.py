"""The report as a feature: it writes the page when a run has been scored."""

from lockstep.feature import Feature, ScoredRun


class Report(Feature):
    def finish(self, run: ScoredRun) -> str:
        def write() -> None:
            # matplotlib is slow to import, and only rank 0 needs it.
            from lockstep.addons.report.page import write_report

            write_report(run.dir, run.metrics, run.splits, run)

        if "folds" not in run.metrics:  # that add-on writes the page, with the rows of its folds
            run.scorer.ranks.on_rank_zero(write)
        return "report.html"
