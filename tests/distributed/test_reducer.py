"""The ranks exchange a stage's gradients as soon as they are whole, and torch's DDP takes no part."""

import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint

import lockstep as package
from lockstep.distributed.reducer import FlatGradients
from lockstep.errors import InputError
from lockstep.model.encoder import Encoder
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Batch, Example
from tests.support import encoders
from tests.support.commands import gap
from tests.support.own_trainer import data_of, trainer_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return encoders.build("bert", tmp_path_factory.mktemp("deep"), num_hidden_layers=7)


def loss_of(encoder):
    batch = Batch([Example.of([encoder.pretrained.tokenizer.window([7, 8, 9])])])
    return encoder(batch, np.arange(5))[:, 0].square().sum()


@pytest.mark.parametrize(("frozen", "checkpointed", "stages"), [(False, False, 3), (False, True, 3), (2, False, 2)])
def test_a_stage_is_reported_when_it_is_whole_and_before_the_next_has_begun(folder, frozen, checkpointed, stages):
    encoder = Encoder(Pretrained(str(folder), 0.0)).train()
    encoder.freeze(frozen)
    if checkpointed:
        encoder.checkpoint_gradients()
    parameters = [each for each in encoder.parameters() if each.requires_grad]
    wanted = torch.autograd.grad(loss_of(encoder), parameters)
    flat, seen = FlatGradients(parameters, encoder.layer_numbers()), []
    for _ in range(2):
        encoder.zero_grad()
        flat.zero()
        seen.clear()
        flat.backward(loss_of(encoder), lambda stage: seen.append([each.clone() for (each,) in flat.messages]))
    assert len(seen) == stages == len(flat.messages) - 1
    for stage, then in enumerate(seen):
        assert torch.equal(then[stage], flat.messages[stage][0]) and not any(map(torch.any, then[stage + 1 : -1]))
    assert all(torch.equal(each.grad, gradient) for each, gradient in zip(parameters, wanted, strict=True))
    assert sum(each.numel() for (each,) in flat.messages) == sum(each.numel() for each in parameters)


def test_a_gradient_that_grows_after_it_was_sent_is_an_error():
    layer, inputs = torch.nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    flat = FlatGradients([layer.weight], {layer.weight: 1})
    flat.zero()
    twice = checkpoint(layer, checkpoint(layer, inputs, use_reentrant=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        flat.backward(twice.sum(), lambda stage: None)


def test_an_encoder_that_is_stored_transposed_trains_and_saves_as_any_other(home, tmp_path):
    """Under `exact`, as on several ranks, the gradients lie in a flat tensor."""
    transposed = shutil.copytree(home / "bert", tmp_path / "transposed")
    stored = load_file(transposed / "model.safetensors")
    (transposed / "model.safetensors").unlink()
    torch.save({name: each.t().contiguous().t() for name, each in stored.items()}, transposed / "pytorch_model.bin")
    weights = []
    for encoder in (home / "bert", transposed):
        data = package.MultiTaskDataModule(data_of(home, "colour").settings.tasks, encoder, exact=2, cache_dir=tmp_path)
        model = package.MultiTaskModule(data, 1e-3)
        trainer_of(tmp_path, max_steps=2, limit_val_batches=0, enable_checkpointing=False).fit(model, datamodule=data)
        weights.append(model.whole_weights())
    assert gap(*weights) == 0
    model.save(tmp_path / "model")


def test_a_hook_for_ddp_is_refused(home, tmp_path):
    data = data_of(home, "colour")
    with pytest.raises(InputError, match="ddp_comm_hook"):
        package.MultiTaskModule(data).check(trainer_of(tmp_path, strategy=DDPStrategy(ddp_comm_hook=print)), data)
