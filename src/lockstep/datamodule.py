"""The `LightningDataModule`: one mixed loader for training, one plain one for each other split."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningDataModule

from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import Splits
from lockstep.mixing import Draw, MixedLoader, Plan
from lockstep.mixing.loader import MicroBatches
from lockstep.mixing.split import Split


@dataclass(frozen=True)
class Loading:
    """How one rank loads. None of it changes a result."""

    batch_size: int
    micro_batch_size: int | None = None
    rank: int = 0
    ranks: int = 1
    num_workers: int = 0

    def in_order(self, feeds: Mapping[str, TaskFeed], max_batches: int | None = None) -> MicroBatches:
        """Every example once. All ranks get the same number of batches, of the same sets."""
        draws = []
        for name, feed in feeds.items():
            batch_size = feed.task.spec.batch_size or self.batch_size
            rows = len(feed) if max_batches is None else min(len(feed), max_batches * batch_size)
            size = min(batch_size, self.micro_batch_size or batch_size) * self.ranks
            draws += [Draw(name, rows, start, min(start + size, rows)) for start in range(0, rows, size)]
        split = Split(self.rank, self.ranks, 1, self.micro_batch_size)
        return MicroBatches(feeds, draws, split, num_workers=self.num_workers)


class MultiTaskData(LightningDataModule):
    def __init__(self, splits: Splits, plan: Plan, loading: Loading, max_val_batches: int | None = None) -> None:
        super().__init__()
        self.splits, self.loading, self.max_val_batches = splits, loading, max_val_batches
        self.loader = MixedLoader(
            splits["train"],
            batch_size=plan.batch_size,
            probs=plan.probs,
            policy=plan.policy,
            seed=plan.seed,
            steps=plan.steps,
            micro_batch_size=loading.micro_batch_size,
            rank=loading.rank,
            ranks=loading.ranks,
            first_step=lambda: self.trainer.global_step if self.trainer else 0,
            num_workers=loading.num_workers,
        )

    def train_dataloader(self) -> MixedLoader:
        return self.loader

    def val_dataloader(self) -> Any:
        return self.loading.in_order(self.splits["val"], self.max_val_batches)
