"""The kernels in Triton's interpreter, against `transformers`' own padded layers under autograd in float64."""

import copy
import pickle

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from lockstep.addons.kernels import families, launching, stack
from lockstep.addons.kernels.choosing import attach
from lockstep.addons.kernels.flat import Flat
from lockstep.model.encoder import Encoder
from lockstep.model.pretrained import Pretrained
from tests.addons.kernels.inputs import bert, packed, random_batch

pytestmark = pytest.mark.kernels


def direction(hidden):
    return torch.randn(hidden.shape, generator=torch.Generator().manual_seed(1)).to(hidden.dtype)


def begin_step(encoder):
    passes = attach(encoder, torch.float32)
    flat = Flat(sorted((each for each in encoder.parameters() if each.requires_grad), key=torch.Tensor.dim))
    passes.begin_step(flat)
    return passes, flat


def assert_matches_autograd(folder, batches, dropout=None, change=lambda encoder: None):
    """All batches run forwards before any runs backwards. Some tokens are wanted twice, and some not at all."""
    ours, reference = packed(folder, dropout), Encoder(Pretrained(str(folder), dropout)).train().double()
    outputs = []
    for encoder in (ours, reference):
        change(encoder)
        passes = begin_step(encoder)[0] if encoder is ours else None
        hidden = torch.cat([encoder(batch, np.r_[3, 0, 3 : len(batch.ids)]) for batch in batches])
        hidden.backward(direction(hidden))
        if passes:
            assert all(each.grad is None or not each.grad.any() for each in ours.parameters())  # not torch's doing
            passes.backward()
        outputs.append(hidden.detach().double())
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)
    for (name, found), wanted in zip(ours.named_parameters(), reference.parameters(), strict=True):
        assert (found.grad is None) == (wanted.grad is None), name
        if wanted.grad is not None:
            torch.testing.assert_close(found.grad.double(), wanted.grad, atol=1e-4, rtol=1e-5, msg=name)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_with_all_its_dropout(family_folder, family):
    assert_matches_autograd(family_folder(family), [random_batch(5, 40, 1, 33, 9)])


def test_a_gpus_tiles_with_texts_that_cross_them_and_sizes_that_are_no_power_of_two(tmp_path, monkeypatch):
    monkeypatch.setattr(launching, "INTERPRETER_TILES", launching.GPU_TILES._replace(norm_rows=8, tokens_per_part=64))
    folder = bert(tmp_path, hidden_size=40, intermediate_size=264, num_hidden_layers=1)
    assert_matches_autograd(folder, [random_batch(3, 140, 1, 49, 20)])


def test_two_passes_before_their_backward_pass_with_frozen_and_checkpointed_layers(tmp_path):
    def change(encoder):
        encoder.freeze(1)
        encoder.checkpoint_gradients()

    batches = [random_batch(7, 20), random_batch(30, 4, seed=1)]
    assert_matches_autograd(bert(tmp_path, num_hidden_layers=3), batches, "hidden", change)


def test_a_stage_is_announced_only_when_its_gradients_are_whole(family_folder, monkeypatch):
    monkeypatch.setattr(stack, "LAYERS_PER_STAGE", 1)
    encoder, announced = packed(family_folder("bert"), 0.0), []
    passes, _ = begin_step(encoder)
    sum(encoder(random_batch(9, seed=seed), np.arange(9)).sin().sum() for seed in (0, 1)).backward()
    queries = [layer.attention.self.query.weight for layer in reversed(encoder.model.encoder.layer)]
    passes.backward(lambda stage: announced.append((stage, queries[stage].grad.clone())))
    assert [stage for stage, _ in announced] == [0, 1]
    assert all(gradient.any() and torch.equal(gradient, queries[stage].grad) for stage, gradient in announced)


def test_it_follows_any_change_to_the_weights_and_leaves_other_passes_to_torch(tmp_path):
    encoder, batch, wanted = packed(bert(tmp_path, num_hidden_layers=1)).eval(), random_batch(6, 3), np.arange(9)
    passes, layer = attach(encoder, torch.float32), encoder.model.encoder.layer[0]
    changes = [
        lambda: None,
        lambda: layer.output.dense.weight.data.mul_(2),  # as weight averaging writes
        lambda: setattr(layer.output.dense, "weight", torch.nn.Parameter(-layer.output.dense.weight.detach())),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            twin = copy.deepcopy(encoder)
            assert passes.takes(batch) and twin.runner is None
            torch.testing.assert_close(encoder(batch, wanted), twin(batch, wanted), atol=1e-5, rtol=0)
        with torch.autocast("cpu", torch.bfloat16):
            assert not passes.takes(batch)
    assert not passes.takes(batch)  # outside a step, nothing would finish its backward pass
    assert pickle.loads(pickle.dumps(encoder)).runner is None


def test_pack_sizes_are_few_and_waste_little():
    sizes = {tokens: stack.pack_size(tokens) for tokens in range(1, 8193)}
    assert len(set(sizes.values())) == 32
    assert all(size % 128 == 0 and 0 <= size - tokens < max(128, tokens / 8) for tokens, size in sizes.items())
