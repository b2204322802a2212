"""oneDNN's linear layers, on any processor that has the library."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lockstep.model import onednn
from lockstep.model.encoder import Encoder
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Batch, Example, Window
from tests.support import encoders

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")


@pytest.mark.parametrize("frozen", [False, 1])
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_they_give_the_same_states_and_gradients_with_dropout_on(tmp_path, family, frozen, monkeypatch):
    calls, linear = [], onednn.onednn_linear
    monkeypatch.setattr(
        onednn, "onednn_linear", lambda *arguments: calls.append(arguments[0].shape[1]) or linear(*arguments)
    )
    monkeypatch.setattr(onednn, "LEAST_WIDTH", 1)
    monkeypatch.setattr(onednn, "LEAST_ROWS", onednn.ROWS)
    tokens = np.random.default_rng(0).integers(len(encoders.VOCABULARY), size=45).tolist()
    examples = [Example.of([Window(ids, [0] * len(ids))]) for ids in (tokens[:7], tokens[7:])]
    for key, example in enumerate(examples, 1):
        example.key = key
    folder, results = encoders.build(family, tmp_path / family), []
    for wanted in (False, True):
        encoder = Encoder(Pretrained(str(folder), 0.1)).train()
        encoder.pack()
        encoder.freeze(frozen)
        encoder.onednn = wanted
        hidden = encoder(Batch(examples), np.array([0, 7, 44]))
        hidden.backward(torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)))
        results.append([hidden, *(parameter.grad for parameter in encoder.parameters())])
        assert set(calls) == ({64} if wanted else set())
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_a_pass_that_is_computed_again_as_for_a_long_text_gives_the_same_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr(onednn, "LEAST_WIDTH", 1)
    monkeypatch.setattr(onednn, "LEAST_ROWS", onednn.ROWS)
    example = Example.of([Window(list(range(20)), [0] * 20)])
    example.key = 1
    encoder = Encoder(Pretrained(str(encoders.build("bert", tmp_path / "bert")), 0.1)).train()
    encoder.pack()
    encoder.onednn = True
    inputs = (Batch([example]), np.array([0]))
    passes = (encoder(*inputs), checkpoint(encoder, *inputs, use_reentrant=False))
    gradients = [torch.autograd.grad(hidden[0, 0], list(encoder.parameters())) for hidden in passes]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
