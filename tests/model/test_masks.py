"""The keyed masks' statistics: they must look like independent draws."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.model.dropout import Masks, token_seeds
from lockstep.tasks.batch import Batch, Example, Window

EXAMPLES, TOKENS, WIDTH, HEADS, P = 64, 48, 128, 4, 0.1


def masks_of(first_key=1, scope="encoder", first_window=0):
    """Consecutive keys are the hardest case for the hash."""
    example = Example.of([Window([0] * TOKENS, [0] * TOKENS)])
    batch = Batch([replace(example, key=first_key + row, first_window=first_window) for row in range(EXAMPLES)])
    return Masks(torch.from_numpy(token_seeds(batch, scope)).view(EXAMPLES, TOKENS))


def hidden(masks, p=P, dtype=torch.float64):
    return masks.drop(torch.ones(EXAMPLES, TOKENS, WIDTH, dtype=dtype), p)


def attention(masks):
    return masks.drop(torch.ones(EXAMPLES, HEADS, TOKENS, TOKENS, dtype=torch.float64), P)


def independent(first, second):
    """Whether the correlation is within 4.5 standard errors of none."""
    return abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 4.5 / first.numel() ** 0.5


@pytest.mark.parametrize("p", [0.02, 0.1, 0.5, 0.9])
def test_the_share_dropped_is_p_and_the_rest_is_scaled_up(p):
    mask = hidden(masks_of(), p)
    variance = p * (1 - p)
    assert float((mask == 0).double().mean()) == pytest.approx(p, abs=4.5 * (variance / mask.numel()) ** 0.5)
    assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-4)
    # The counts per token and per feature vary as binomial counts do.
    assert float((mask == 0).sum(2).double().var()) == pytest.approx(WIDTH * variance, rel=0.12)
    assert float((mask == 0).sum((0, 1)).double().var()) == pytest.approx(EXAMPLES * TOKENS * variance, rel=0.5)


def test_p_of_one_drops_everything():
    assert not hidden(masks_of(), 1.0).any()


@pytest.mark.parametrize("draw", [hidden, attention])
def test_sites_steps_windows_and_scopes_are_independent(draw):
    masks = masks_of()
    first, *later_sites = (draw(masks) for _ in range(20))
    others = [masks_of(first_key=1 + EXAMPLES), masks_of(first_window=1), masks_of(scope="head a")]
    assert all(independent(first, other) for other in [*later_sites, *map(draw, others)])
    assert torch.equal(first, draw(masks_of())) and not independent(first, first)


@pytest.mark.parametrize("draw", [hidden, attention])
def test_neighbouring_examples_heads_tokens_and_features_are_independent(draw):
    mask = draw(masks_of())
    assert float((mask == 0).double().mean()) == pytest.approx(P, abs=2e-3)
    for axis in range(mask.dim()):
        along = mask.movedim(axis, 0)
        for lag in (1, 2, 3):
            assert independent(along[lag:], along[:-lag])
            # Neighbours whose slices were next to each other would have the same mask, shifted.
            assert independent(along[lag:, ..., 1:], along[:-lag, ..., :-1])
            assert independent(along[lag:, ..., :-1], along[:-lag, ..., 1:])


def test_no_two_tokens_share_a_generator():
    batches = [masks_of(), masks_of(first_window=1), masks_of(scope="head a")]
    assert len(torch.cat([masks.states for masks in batches]).unique()) == 3 * EXAMPLES * TOKENS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_type_drops_the_same_values_and_keeps_the_mean(dtype):
    values = (1 + torch.rand(EXAMPLES, TOKENS, WIDTH, generator=torch.Generator().manual_seed(0))).to(dtype)
    output, exact = masks_of().drop(values, P), masks_of().drop(values.double(), P)
    assert output.dtype == dtype and torch.equal(output == 0, exact == 0)
    assert float(output.double().sum() / exact.sum()) == pytest.approx(1, abs=2e-4)  # 1 / 0.9 in bf16 is 16e-4 off


def test_no_value_is_read_back_from_the_device():
    masks = Masks(masks_of().states.to("meta"))
    for shape in ((EXAMPLES, TOKENS, WIDTH), (EXAMPLES, HEADS, TOKENS, TOKENS)):
        assert masks.drop(torch.ones(shape, device="meta"), P).shape == shape
