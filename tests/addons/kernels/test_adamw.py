"""The fused optimizer against torch's own."""

import io

import pytest
import torch
from torch import nn

pytest.importorskip("triton")

from lockstep.addons.kernels import adamw
from lockstep.errors import InputError

pytestmark = pytest.mark.kernels


def build(kind, weights=None):
    generator = torch.Generator().manual_seed(0)
    weights = weights or [torch.randn(shape, generator=generator) for shape in [(9, 11), (5, 3), (70,), ()]]
    parameters = [nn.Parameter(each.detach().clone()) for each in weights]
    groups = [{"params": parameters[:2], "weight_decay": 0.3}, {"params": parameters[2:], "weight_decay": 0, "lr": 0.3}]
    return parameters, kind(groups, lr=0.1, betas=(0.9, 0.99), eps=1e-3)


def step(parameters, optimizer, number, max_norm=0.0):
    def closure():
        optimizer.zero_grad()
        loss = sum((number * each).sin().sum() for each in parameters)
        loss.backward()
        if isinstance(optimizer, adamw.AdamW):
            optimizer.max_norm = max_norm
        elif max_norm:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        return loss

    return optimizer.step(closure)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-6, rtol=0)


def test_steps_with_clipping_under_a_scheduler_that_also_moves_the_betas():
    results = []
    for kind in (adamw.AdamW, torch.optim.AdamW):
        parameters, optimizer = build(kind)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=8)
        for number, max_norm in enumerate([0.5, 0.0, 1e3, 0.5], 1):
            assert step(parameters, optimizer, 1 / number, max_norm) is not None
            scheduler.step()
            nn.ParameterList(parameters).zero_grad()  # as Lightning does before it validates
            parameters[1].data = parameters[1].data * 0.5  # new memory
        results.append(parameters)
    assert_same(*results)


def test_each_continues_from_the_others_state_dict():
    wanted, reference = build(torch.optim.AdamW)
    parameters, state = None, None
    for number, kind in enumerate([adamw.AdamW, torch.optim.AdamW, adamw.AdamW], 1):
        parameters, optimizer = build(kind, parameters)
        if state:
            optimizer.load_state_dict(state)
        step(parameters, optimizer, 1 / number)
        step(wanted, reference, 1 / number)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert state["param_groups"] == reference.state_dict()["param_groups"]
        assert_same(state["state"], reference.state_dict()["state"])
    assert_same(parameters, wanted)


def test_clipping_spreads_a_nan_as_torchs_does():
    parameters, optimizer = build(adamw.AdamW)
    parameters[0].grad[0, 0], optimizer.max_norm = torch.nan, 1.0
    optimizer.step()
    assert all(each.isnan().all() for each in parameters)


def test_a_group_that_asks_for_what_the_kernel_lacks_is_refused():
    with pytest.raises(InputError, match="the fused AdamW has no amsgrad"):
        adamw.AdamW([{"params": [nn.Parameter(torch.ones(2))], "amsgrad": True}])
