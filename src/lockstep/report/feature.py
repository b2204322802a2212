"""The report as a feature: it notes the saved model's answers while they are scored, and then writes the page."""

from torch import Tensor

from lockstep.feature import Feature, ScoredRun
from lockstep.mixing import MicroBatch
from lockstep.report.findings import Findings
from lockstep.tasks.base import Task


class Report(Feature):
    def __init__(self) -> None:
        self._findings: dict[str, Findings] = {}  # by validation set

    def observe(self, split: str, task: Task, micro_batch: MicroBatch, logits: Tensor) -> None:
        if split == "val":
            self._findings.setdefault(micro_batch.task, Findings(task)).update(micro_batch, logits)

    def finish(self, run: ScoredRun) -> None:
        findings, self._findings = self._findings, {}
        for each in findings.values():
            each.join(run.scorer.ranks)

        def write() -> None:
            from lockstep.report.page import write_report  # matplotlib is slow to import, and only rank 0 needs it

            write_report(run.dir, run.metrics, run.history, run.audit, run.plan, run.data.splits, findings)

        run.scorer.ranks.on_rank_zero(write)
