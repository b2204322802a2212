"""Fails when a Lightning release moves something that `lightning_internals.py` relies on."""

import inspect
import signal

import pytest
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from lockstep.distributed.lightning_internals import leave_signals_alone, set_global_step
from lockstep.mixing import MixedLoader
from tests.mixing.test_loader import DATA, Recorder, trainer


class Watcher(Recorder):
    def on_train_start(self):
        self.handler = signal.getsignal(signal.SIGTERM)


@pytest.mark.filterwarnings("ignore")
def test_the_step_and_the_signals_are_ours():
    model, stock = Watcher(), trainer(max_steps=104, num_sanity_val_steps=0)
    leave_signals_alone(stock)
    set_global_step(stock, 100)
    stock.fit(model, MixedLoader(DATA, batch_size=4))
    assert len(model.steps) == 4
    assert model.handler == signal.getsignal(signal.SIGTERM)


def test_the_poll_for_signals_is_where_we_turn_it_off():
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(_TrainingEpochLoop.advance)
