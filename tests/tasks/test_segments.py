"""Operations on all of a batch's texts at once, against loops over the texts."""

import math

import pytest
import torch

from lockstep.tasks.batch import Batch, Example, Segments
from lockstep.tasks.classification import Classification
from lockstep.tasks.long_inputs import log_mean_exp
from tests.support import corpus
from tests.support.operators import assert_no_loop_over_rows

SIZES = [3, 1, 40, 2]
ONE_BY_ONE = {
    Segments.sum: lambda own: own.sum(0, keepdim=True),
    Segments.mean: lambda own: own.mean(0, keepdim=True),
    Segments.max: lambda own: own.amax(0, keepdim=True),
    Segments.log_softmax: lambda own: own.log_softmax(0),
    log_mean_exp: lambda own: own.logsumexp(0, keepdim=True) - math.log(len(own)),
}


def segments(sizes):
    return Segments(sizes, Batch([Example.of([])]))


@pytest.mark.parametrize("function", ONE_BY_ONE, ids=lambda function: function.__name__)
def test_values_and_gradients_are_those_of_a_loop(function):
    """Whole numbers give ties, also at 0. The last column would overflow `exp`."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-2, 2, (sum(SIZES), 5), generator=generator) * torch.tensor([1, 1, 1, 1, 1000.0]).double()
    values.requires_grad_()
    found, wanted = function(segments(SIZES), values), torch.cat(list(map(ONE_BY_ONE[function], values.split(SIZES))))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-12)
    direction = torch.randn(wanted.shape, generator=generator, dtype=torch.float64)
    gradients = (torch.autograd.grad(each, values, direction) for each in (found, wanted))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-12)


def test_a_mean_has_the_same_bits_in_any_batch():
    values = torch.randn(sum(SIZES), 24, generator=torch.Generator().manual_seed(0))
    alone = [segments([len(own)]).mean(own) for own in values.split(SIZES)]
    assert torch.equal(segments(SIZES).mean(values), torch.cat(alone))


@pytest.mark.parametrize("pooling", ["mean", "max", "late"])
def test_no_pooling_of_tokens_loops_over_rows(lockstep, pooling):
    job = lockstep.job(lockstep.tasks("pair"), "data.batch_size=8", "trainer.max_steps=1")
    job.network.head("pair").pooling = pooling
    assert_no_loop_over_rows(job)


class OwnPooling(Classification):
    def pool_windows(self, logits):
        return super().pool_windows(logits) + logits[0]


def test_a_kinds_own_pool_windows_gets_one_long_text_at_a_time(lockstep):
    keys = [f"tasks.colour.{key}={value}" for key, value in corpus.WINDOWS.items()]
    job = lockstep.job(lockstep.tasks("colour"), f"tasks.colour.kind={__name__}.OwnPooling", *keys, "data.batch_size=8")
    network, feed = job.network.double().eval(), job.splits["train"]["colour"]
    batch = Batch([feed.file[row] for row in range(len(feed))])
    by_text = network.forward_each([("colour", batch)])[0].logits.split(batch.windows_per_example)
    wanted = [own.logsumexp(0) - math.log(len(own)) + own[0] * (len(own) > 1) for own in by_text]
    assert {1, 2} <= set(batch.windows_per_example)
    torch.testing.assert_close(network("colour", batch), torch.stack(wanted), rtol=0, atol=1e-12)
    with pytest.raises(AssertionError, match="colour launches more for more rows"):
        assert_no_loop_over_rows(job)
