"""A step looks at no weight unless one may have moved, and then it follows it."""

import cProfile
import pstats

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

pytest.importorskip("triton")

import lockstep as package
from benchmarks import host_share
from lockstep.addons.kernels.flat import Flat
from tests.support.commands import gap
from tests.support.own_trainer import data_of, trainer_of

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore")]

STEPS = 4


def test_a_steps_python_calls_do_not_grow_with_the_layers_and_the_worker_packs(tmp_path, monkeypatch):
    monkeypatch.setattr(host_share, "FILE_ROWS", 64)
    monkeypatch.setattr(host_share, "COUNTED_STEPS", 1)
    calls = {}
    for layers in (1, 12):
        monkeypatch.setattr(host_share, "LAYERS", layers)
        (folder := tmp_path / str(layers)).mkdir()
        host_share.write_inputs(folder)
        meter = host_share.Meter(STEPS, cProfile.Profile())
        host_share.lockstep_step(folder, "classification", 4, meter)
        stats = pstats.Stats(meter.profile)
        calls[layers] = stats.total_calls / STEPS
        called = {name for _, _, name in stats.stats}
        assert "training_step" in called and not called & {"fillers", "token_seeds", "copy_each", "examples"}
    assert calls[12] - calls[1] < 44  # 176 more tensors. A few calls depend on how a message arrives.


MOVES = {
    "data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    "set_": lambda layer: layer.weight.set_(layer.weight * 2),
    "dtype": lambda layer: layer.double().float(),
    "zero_grad": lambda layer: layer.zero_grad(),
    "del grad": lambda layer: delattr(layer.weight, "grad"),
    "grad": lambda layer: setattr(layer.weight, "grad", torch.ones(2, 3)),
    "grad.data": lambda layer: setattr(layer.weight.grad, "data", torch.ones(2, 3)),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("kind", [nn.Parameter, type("UsersParameter", (nn.Parameter,), {})])
@torch.no_grad()
def test_the_flat_buffers_take_back_whatever_has_moved(move, kind):
    layer = nn.Linear(3, 2, bias=False)
    layer.weight = kind(torch.arange(6.0).view(2, 3))
    flat = Flat(layer.parameters())
    flat.gradients.fill_(5)
    assert flat.watch.untouched == (kind is nn.Parameter)
    MOVES[move](layer)
    flat.attach()
    assert flat.weights.data_ptr() == layer.weight.data_ptr()
    assert flat.gradients.data_ptr() == layer.weight.grad.data_ptr()
    assert flat.weights[5] == (10 if move in ("data", "set_") else 5)
    assert flat.gradients[0] == {"zero_grad": 0, "del grad": 0, "grad": 1, "grad.data": 1}.get(move, 5)


class Meddles(Callback):
    """Gives weights and gradients other memory, in a different way in each step, and validates on other weights."""

    def on_train_batch_start(self, trainer, module, *_):
        frozen, learning = (layer.output.dense for layer in module.network.encoder.model.encoder.layer)
        if trainer.global_step == 1:
            learning.weight.data = learning.weight.data * 3
            module.zero_grad()
        elif trainer.global_step == 2:
            frozen.weight = nn.Parameter(frozen.weight * 3, requires_grad=False)
        elif trainer.global_step == 3:
            frozen.weight.data = frozen.weight.data * -1
        elif trainer.global_step == 4:
            for each in (frozen, learning):
                each.weight.data.mul_(2)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 0:
            weight = module.network.encoder.model.encoder.layer[1].output.dense.weight
            weight.grad.data = -weight.grad.data

    def on_validation_start(self, trainer, module):
        self.weight = module.network.encoder.model.encoder.layer[1].output.dense.weight
        self.own, self.weight.data = self.weight.data, self.weight.data * -5

    def on_validation_end(self, *_):
        self.weight.data = self.own


def test_a_run_whose_callback_moves_weights_and_gradients_ends_as_on_torchs_kernels(home, tmp_path):
    results = []
    for kernels in ("fused", "torch"):
        data = data_of(home, "colour")
        model = package.MultiTaskModule(data, 1e-3, kernels=kernels, freeze=1, optimizer_args={"eps": 1e-4})
        validation = {"limit_val_batches": 1, "val_check_interval": 5, "check_val_every_n_epoch": None}
        options = {"precision": "32-true", "num_sanity_val_steps": 0, "enable_checkpointing": False}
        trainer_of(tmp_path, max_steps=6, callbacks=[Meddles()], **validation, **options).fit(model, datamodule=data)
        assert {type(each) for each in model.parameters()} == {nn.Parameter}
        results.append((model.whole_weights(), model.scores["colour"]["loss"]))
    (weights, loss), (torchs_weights, torchs_loss) = results
    assert gap(weights, torchs_weights) < 2e-5 and loss == pytest.approx(torchs_loss, abs=1e-6)
