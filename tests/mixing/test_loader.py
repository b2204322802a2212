"""`MixedLoader` on its own, and under a stock Lightning `Trainer`."""

import os

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from lockstep.distributed.lightning_internals import set_global_step
from lockstep.mixing import MixedLoader

DATA = {"low": range(10), "high": range(100, 123)}


def steps_of(loader):
    return [(batch.step, batch.task, batch.data.tolist() if batch.ids else []) for batch, _, _ in loader]


class Watched:
    def __init__(self):
        self.reads = []

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.reads.append(index)
        return os.getpid()


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.steps = []

    def training_step(self, batch, _):
        self.steps.append(batch.step)
        return self.weight.sum()

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches  # builds the iterator early
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(accelerator="cpu", max_epochs=1, use_distributed_sampler=False, **quiet, **options)


def test_it_is_a_combined_loader_with_a_random_mode():
    loader = MixedLoader(DATA, mode="random", batch_size=4)
    assert isinstance(loader, CombinedLoader)
    assert (loader.mode, len(loader)) == ("random", 3 + 6)


def test_ranks_and_workers_share_the_batches_of_one_process():
    whole = steps_of(MixedLoader(DATA, batch_size=4, steps=20))
    parts = [
        part
        for rank in range(3)
        for part in steps_of(
            MixedLoader(DATA, batch_size=4, steps=20, rank=rank, ranks=3, micro_batch_size=1, num_workers=rank)
        )
    ]
    for step, task, values in whole:
        assert {name for at, name, _ in parts if at == step} == {task}
        assert sorted(value for at, _, part in parts if at == step for value in part) == sorted(values)


def test_step_one_million_reads_only_its_own_rows():
    data = Watched()
    loader = MixedLoader({"a": data, "b": data}, batch_size=4, steps=2_000_000, first_step=lambda: 1_000_000)
    assert loader.plan[1_000_000].pass_index > 1000 and data.reads == []
    assert next(iter(loader))[0].ids == data.reads == loader.plan[1_000_000].ids.tolist()


def test_all_tasks_share_one_pool_of_workers():
    loader = MixedLoader({name: Watched() for name in "abc"}, batch_size=2, steps=30, num_workers=2)
    assert len({pid for *_, pids in steps_of(loader) for pid in pids}) == 2


def test_loading_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    steps_of(MixedLoader(DATA, batch_size=4))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore")
def test_limit_train_batches_is_obeyed():
    model = Recorder()
    trainer(limit_train_batches=3).fit(model, MixedLoader(DATA, batch_size=4))
    assert model.steps == [0, 1, 2]


@pytest.mark.filterwarnings("ignore")
def test_the_step_is_read_late_and_the_length_stays_whole():
    class Restored(Recorder):
        def on_fit_start(self):
            set_global_step(self.trainer, 5)

    model, stock = Restored(), trainer()
    loader = MixedLoader(DATA, batch_size=4, first_step=lambda: stock.global_step)
    stock.fit(model, loader)
    assert (model.steps, model.estimate, len(loader)) == ([5, 6, 7, 8], 9, 9)
