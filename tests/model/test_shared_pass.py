"""`Network.forward_each` gives what one pass per task gives."""

from dataclasses import replace

import pytest
import torch

from lockstep.doc import Doc
from lockstep.tasks.batch import Batch
from tests.support import encoders
from tests.support.corpus import WORDS

TEXTS = [WORDS[:3], WORDS[2:9], WORDS[5:6]]


def batches_of(network, texts):
    docs = list(map(Doc.from_words, texts))
    encoded = {name: network.tasks[name].encode(docs) for name in ("flow", "places", "colour")}
    return {
        name: Batch([replace(e, key=key) for key, e in enumerate(examples, 1)]) for name, examples in encoded.items()
    }


@pytest.mark.parametrize("family", ["bert", "xlnet"])
def test_one_pass_gives_each_tasks_logits_and_gradients_with_dropout(lockstep, tmp_path, family):
    encoder = encoders.build(family, tmp_path)
    job = lockstep.job(lockstep.tasks("flow", "places", "colour"), f"model.encoder={encoder}", "model.dropout=0.2")
    network = job.network.double()
    network.encoder.pack()
    batches, passes = batches_of(network, TEXTS), []
    network.encoder.register_forward_hook(lambda *_: passes.append(1))
    outputs = network.forward_each(list(batches.items()))
    shared = {name: output.logits for name, output in zip(batches, outputs, strict=True)}
    assert len(passes) == 1
    apart = {name: network(name, batch) for name, batch in batches.items()}
    torch.testing.assert_close(shared, apart, rtol=0, atol=1e-12)
    weights, losses = list(network.parameters()), [sum(x.square().sum() for x in y.values()) for y in (shared, apart)]
    gradients = [torch.autograd.grad(loss, weights, materialize_grads=True) for loss in losses]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)
    with pytest.raises(ValueError, match="'flow' and 'places' read different tokens"):
        network.forward_each([("flow", batches["flow"]), ("places", batches_of(network, TEXTS[::-1])["places"])])
