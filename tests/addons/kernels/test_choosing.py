"""What keeps the fused kernels out is named, and the trial finds a wrong kernel."""

import logging
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpreterBuilder

import lockstep as package
from lockstep.addons.kernels import adamw, attention, choosing, norms, trial
from lockstep.addons.kernels.choosing import choose_kernels
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.settings import Model, Settings
from lockstep.storage.checkpoints import Begun, with_begun_defaults
from tests.addons.kernels.inputs import bert, packed, random_batch
from tests.support.own_trainer import data_of, trainer_of
from tests.support.simulated_cuda import triton_kernels

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("arguments", "precision", "message"),
    [
        pytest.param(
            {"lora_rank": 2},
            "32-true",
            "the adapters of model.lora",
            marks=[pytest.mark.lora, pytest.mark.addon("lora")],
        ),
        ({"optimizer": torch.optim.SGD}, "32-true", "optim._target_=torch.optim.sgd.SGD"),
        ({"optimizer_args": {"amsgrad": True}}, "32-true", "optim.amsgrad"),
        ({"fused": False}, "32-true", "optim.fused=false"),
        ({"packed": False}, "32-true", "need packed input"),
        ({}, "64-true", "trainer.precision=64-true"),
        ({}, "bf16-mixed", "interpreter needs trainer.precision=32-true"),
    ],
)
def test_fused_refuses_a_setting_that_it_does_not_cover(home, tmp_path, arguments, precision, message):
    data = data_of(home, "colour")
    model = package.MultiTaskModule(data, kernels="fused", **arguments)
    with pytest.raises(InputError, match=f"model.kernels=fused: .*{message}"):
        trainer_of(tmp_path, max_steps=1, precision=precision).fit(model, datamodule=data)


def test_auto_says_why_in_one_line_and_leaves_torch_in_place(family_folder, tmp_path, caplog, monkeypatch):
    def reason(encoder):
        caplog.clear()
        with caplog.at_level(logging.INFO, "lockstep"):
            assert choose_kernels(encoder, Model(kernels="auto"), "32-true", Ranks()) is None
        assert encoder.runner is None and len(caplog.messages) == 1 and encoder.fallbacks[-1] in caplog.text
        return caplog.messages[0]

    assert "the albert family" in reason(packed(family_folder("albert")))
    assert "the activation relu" in reason(packed(bert(tmp_path, hidden_act="relu")))
    hooked, partly_frozen, plain = (packed(family_folder("bert")) for _ in range(3))
    hooked.model.encoder.layer[0].register_forward_hook(lambda *_: None)
    assert "hooks" in reason(hooked)
    partly_frozen.model.encoder.layer[1].requires_grad_(False)
    assert "frozen weights other than" in reason(partly_frozen)
    monkeypatch.setattr(norms, "add_norm", None)
    assert "failed their trial (TypeError: " in reason(plain)
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "need an NVIDIA GPU" in reason(plain)


class Changed:
    """Launches `kernel` with one argument changed."""

    def __init__(self, kernel, name, change):
        self.kernel, self.name, self.change = kernel, name, change

    def __getitem__(self, grid):
        def launch(*arguments, **named):
            named |= dict(zip(self.kernel.arg_names, arguments, strict=False))
            self.kernel[grid](**named | {self.name: self.change(named[self.name])})

        return launch


@pytest.mark.parametrize(
    ("module", "kernel", "argument", "change", "found"),
    [
        (attention, "attend", "offsets", lambda offsets: offsets if offsets is None else offsets + 1, "with dropout"),
        (attention, "key_value_gradient", "boost", lambda boost: 1.0, "gradient of encoder.layer.0.attention.self.v"),
        (norms, "bias_gradient", "before_gelu", lambda values: None, "gradient of encoder.layer.0.intermediate"),
        (adamw, "update", "decay", lambda decay: 1.0, "AdamW's step"),
        (adamw, "update", "norm", torch.zeros_like, "AdamW's step"),
    ],
)
def test_the_trial_finds_a_wrong_kernel(tmp_path, monkeypatch, module, kernel, argument, change, found):
    encoder = packed(bert(tmp_path, num_hidden_layers=1))
    monkeypatch.setattr(module, kernel, Changed(getattr(module, kernel), argument, change))
    assert found in trial.fault(encoder, {"two texts": random_batch(20, 7)}, torch.float32, training=True)


@pytest.fixture(scope="module")
def with_512_positions(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 32, "initializer_range": 0.1}
    return bert(tmp_path_factory.mktemp("long"), **sizes)


@pytest.fixture
def in_bfloat16(monkeypatch):
    """Teaches the interpreter and the CPU what the kernels need of a GPU."""

    def addmm(bias, first, second, out_dtype=None, addmm=torch.addmm, **options):
        return addmm(bias, first.to(bias.dtype), second.to(bias.dtype), **options)

    monkeypatch.setattr(torch, "addmm", addmm)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", triton_kernels.cast_rounding)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", triton_kernels.dot_widening)


def with_attention_off_by(monkeypatch, share, when):
    forward = attention.Attention.forward

    def wrong(self, *arguments):
        out, log_sums = forward(self, *arguments)
        return out * (1 + share * when(self)), log_sums

    monkeypatch.setattr(attention.Attention, "forward", wrong)


def test_in_bfloat16_right_kernels_pass_and_one_that_is_4_percent_wrong_fails(
    with_512_positions, in_bfloat16, monkeypatch
):
    encoder, batches = packed(with_512_positions), {"texts": random_batch(20, 70, 7), "a text": random_batch(140)}
    assert trial.fault(encoder, batches, torch.bfloat16, training=True) is None
    backward = attention.Attention.backward

    def wrong_for_queries(self, *arguments):
        d_qkv = backward(self, *arguments)
        d_qkv[:, : d_qkv.shape[1] // 3] *= 1.04
        return d_qkv

    monkeypatch.setattr(attention.Attention, "backward", wrong_for_queries)
    assert "attention.self.query" in trial.fault(encoder, batches, torch.bfloat16, training=True)


@pytest.mark.parametrize(
    ("when", "found"),
    [
        (lambda attention: int((attention.ends - attention.starts).max()) == 512, "on a full-length text"),
        (lambda attention: len(attention.starts) > 4096, "on a large pack"),
    ],
)
def test_on_a_real_gpu_the_trial_finds_a_kernel_that_is_wrong_only_on_large_input(
    with_512_positions, monkeypatch, when, found
):
    with_attention_off_by(monkeypatch, 0.04, when)
    monkeypatch.setattr(choosing, "_obstacles", lambda *_: iter(()))
    monkeypatch.setattr(choosing, "_interprets", lambda: False)
    with pytest.raises(InputError, match=f"failed their trial .{found}, the output"):
        choose_kernels(packed(with_512_positions), Model(kernels="fused"), "32-true", Ranks())


def test_the_trials_large_pack_keeps_to_the_token_budget(with_512_positions):
    assert 1000 < len(choosing.large_batches(packed(with_512_positions), 2048)["a large pack"].ids) <= 2048


def test_the_trial_changes_neither_the_encoder_nor_the_generator(tmp_path):
    encoder = packed(bert(tmp_path, num_hidden_layers=1))
    before = {name: (each.data_ptr(), each.clone()) for name, each in encoder.named_parameters()}
    state = torch.get_rng_state()
    assert trial.fault(encoder, {"two texts": random_batch(20, 7)}, torch.float32, training=True) is None
    assert torch.equal(state, torch.get_rng_state()) and encoder.training and encoder.runner is None
    for name, each in encoder.named_parameters():
        assert each.grad is None and each.data_ptr() == before[name][0] and torch.equal(each, before[name][1])


def test_an_exact_run_from_before_the_kernels_continues_with_torchs():
    settings = Settings(exact=2, model={"kernels": "auto"})
    for recorded, kernels in (({}, "torch"), ({"model.kernels": "auto"}, "auto")):
        begun = Begun.of({"tasks": [], "exact": 2} | recorded, {}, Path("last.ckpt"))
        assert with_begun_defaults(settings, begun).model.kernels == kernels
