"""What `speed=gpu` makes of each card, and what a run says about its GPUs. `test_simulated_gpu.py` has whole runs."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
import torch
from transformers import BertConfig

import lockstep as package
from lockstep import internals
from lockstep.callbacks.gpu_advice import advice_on_settings, advice_on_tokens
from lockstep.config.checking import settings_of
from lockstep.distributed import gpus
from lockstep.distributed.allocator import explaining_out_of_memory
from lockstep.distributed.launch import layout_of
from lockstep.distributed.layout import Card, Layout
from lockstep.errors import InputError, OutOfMemory
from lockstep.model.encoder import Encoder
from lockstep.model.pretrained import Pretrained
from lockstep.settings import Settings
from lockstep.storage.checkpoints import Begun, with_begun_defaults
from lockstep.tasks.batch import Batch, Example, Window
from tests.support import encoders
from tests.support.own_trainer import data_of

P100, T4, A10, H100 = (Card(*each) for each in [((6, 0), 16e9), ((7, 5), 15.8e9), ((8, 6), 23.7e9), ((9, 0), 85e9)])
BASE, LARGE = BertConfig(), BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16)


@pytest.fixture(scope="module")
def fast():
    return settings_of(speed="gpu")


def on(card, devices=1, nodes=1):
    return Layout(card is not None, devices, nodes, card=card)


def chosen(settings, card, config=BASE):
    suited = gpus.suited(settings, on(card), lambda: config)
    return suited.trainer.precision, suited.model.attention, suited.data.micro_batch_tokens


def batch_of(*lengths):
    return Batch([Example.of([Window([5] * length, [0] * length)]) for length in lengths])


@pytest.mark.parametrize(
    ("card", "config", "wanted"),
    [
        (H100, BASE, ("bf16-mixed", "flash", 32768)),
        (A10, BASE, ("bf16-mixed", "flash", 16384)),
        (A10, LARGE, ("bf16-mixed", "flash", 4096)),
        (T4, BASE, ("16-mixed", "grouped", 8192)),
        (T4, LARGE, ("16-mixed", "grouped", 2048)),
        (P100, BASE, ("32-true", "grouped", 4096)),
        (gpus.weakest([H100, T4, A10]), BASE, ("16-mixed", "grouped", 8192)),
        (Card((8, 6), 4e9), LARGE, ("bf16-mixed", "flash", 512)),
        (None, BASE, ("32-true", "grouped", 4096)),
    ],
)
def test_speed_gpu_suits_the_card_and_the_encoder(fast, card, config, wanted):
    assert chosen(fast, card, config) == wanted


def test_an_explicit_setting_wins_and_the_others_suit_it(fast):
    assert chosen(fast.changed(trainer={"precision": "32"}), A10) == ("32-true", "grouped", 8192)
    assert chosen(fast.changed(trainer={"precision": "bf16"}), T4) == ("bf16-mixed", "grouped", 8192)
    assert chosen(fast.changed(data={"micro_batch_tokens": None}), T4)[2] is None


def test_under_exact_the_memory_does_not_decide_the_bits_and_no_loss_is_scaled(fast):
    exact = fast.changed(exact=4)
    assert chosen(exact, H100) == chosen(exact, A10) == ("bf16-mixed", "flash", 8192)
    assert chosen(exact, T4)[0] == "32-true"


def test_a_resumed_run_keeps_all_that_decides_its_result(fast):
    def resumed(settings, earlier):
        identity = gpus.suited(earlier, on(H100), lambda: BASE).decisive() | {"defaults": []}
        return with_begun_defaults(settings, Begun(identity, {}, {}, Path()))

    assert chosen(resumed(fast, fast), T4) == ("bf16-mixed", "grouped", 8192)
    earlier = fast.changed(exact=4, data={"micro_batch_tokens": 32768})
    assert chosen(resumed(fast.changed(exact=4), earlier), A10) == ("bf16-mixed", "flash", 32768)


@pytest.mark.addon("folds")
def test_so_do_its_folds_unless_they_need_a_gpu_and_have_none(lockstep):
    options = (lockstep.tasks("colour"), "folds=2", "trainer.max_steps=2")
    run = lockstep.train(*options, "trainer.precision=64-true")
    assert "has finished" in lockstep.train(*options, "trainer.precision=auto", run_dir=run.dir).output
    record = run.dir / "provenance.json"
    record.write_text(record.read_text().replace("64-true", "16-mixed"))
    refused = lockstep.train(*options, "trainer.precision=auto", run_dir=run.dir, ok=False)
    assert "16-mixed needs a GPU" in refused.output


def test_the_classes_for_an_own_trainer_refuse_auto(home):
    with pytest.raises(InputError, match=r"data\.micro_batch_tokens: auto needs"):
        data_of(home, "colour", micro_batch_tokens="auto")


def test_with_no_gpu_it_trains_as_without_it_and_says_so(lockstep, caplog):
    job = lockstep.job(lockstep.tasks("colour"), "speed=gpu")
    gpus.show_choice(lockstep.settings("speed=gpu"), job.settings, on(None))
    assert job.trainer.precision == "32-true" and job.data.loading.micro_batch_tokens == 4096
    assert "there is no CUDA GPU for speed=gpu" in caplog.text


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_the_estimate_of_a_tokens_activations_is_above_what_torch_keeps_and_near_it(tmp_path, precision):
    folder = encoders.build("bert", tmp_path, hidden_size=64, intermediate_size=256, num_hidden_layers=3)
    encoder = Encoder(Pretrained(str(folder), "hidden")).train()
    encoder.pack()

    def kept(texts):
        batch, sizes = batch_of(*[16] * texts), {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with hooks, torch.autocast("cpu", enabled=precision != "32-true"):
            encoder(batch, np.arange(len(batch.ids)))
        return sum(sizes.values())

    share = (kept(8) - kept(4)) / (4 * 16) / gpus.activation_bytes(encoder.pretrained.config, precision)
    assert 0.5 < share < 1


def test_a_run_that_could_be_faster_is_told_in_one_line(fast):
    def advice(settings, card, **options):
        suited = gpus.suited(settings, on(card), lambda: BASE)
        return " ".join(advice_on_settings(settings, suited, on(card), **options))

    plain, bf16 = Settings(), Settings(trainer={"precision": "bf16"})
    assert "Add speed=gpu" in advice(plain, T4) and "Add speed=gpu" in advice(bf16, H100)
    assert "emulates bf16" in advice(bf16, T4)
    assert not (advice(fast, H100) or advice(plain, None) or advice(plain, H100, resumes=True))


def test_too_few_tokens_for_several_gpus_name_the_batch_size_that_gives_enough():
    assert "data.batch_size from 32 to 640" in next(advice_on_tokens(100, 32, on(H100, devices=8)))
    assert "from 1024 to 2048" in next(advice_on_tokens(5000, 1024, on(H100, devices=4, nodes=2)))
    for tokens, layout in ((5000, on(H100, devices=8)), (100, on(H100)), (100, replace(on(None), devices=4))):
        assert not list(advice_on_tokens(tokens, 32, layout))


def test_a_gpu_whose_driver_is_too_old_is_named_and_the_cpu_stays_open(monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Please update", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.raises(InputError, match=r"driver on your system is too old\). .* trainer.accelerator=cpu"):
        layout_of(Settings())
    assert not layout_of(Settings(trainer={"accelerator": "cpu"})).cuda


@pytest.mark.parametrize(
    ("error", "batches", "budget", "remedy"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), [batch_of(500, 400)], 32768, "is 32768: lower it to 256"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), [batch_of(9), batch_of(*[9] * 30)], None, "to 128"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), [batch_of(*[50] * 9)], 128, "is 128: lower it to 64"),
        (torch.OutOfMemoryError("CUDA out of memory."), [batch_of(512)], 4096, "data.max_length=256"),
        (torch.OutOfMemoryError("CUDA out of memory."), [], None, "a smaller batch will not help"),
    ],
)
def test_running_out_of_memory_names_what_would_help(error, batches, budget, remedy):
    with (
        pytest.raises(OutOfMemory, match=remedy),
        explaining_out_of_memory(),
        explaining_out_of_memory(batches, budget),
    ):
        raise error


class FullOnTheLastRank(package.Feature):
    def loss(self, forward):
        if torch.distributed.get_rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")


def test_one_rank_that_runs_out_of_memory_says_so_and_ends_the_others(lockstep):
    full = f"features.full._target_={__name__}.FullOnTheLastRank"
    run = lockstep.train(lockstep.tasks("pair"), "trainer.devices=2", full, ok=False)
    assert (
        "Error on rank 1: The GPU ran out of memory" in run.output and "data.micro_batch_tokens is 4096" in run.output
    )
    assert run.code == 1 and "Traceback" not in run.output
    run.assert_nothing_is_left()


def test_any_other_error_is_left_as_it_is():
    with pytest.raises(RuntimeError, match=r"^CUDA error: an illegal"), explaining_out_of_memory():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.mark.addon("predict")
def test_a_loaded_model_names_its_own_argument(home, tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    package.MultiTaskModule(data_of(home, "colour")).save(tmp_path / "model")
    model = package.load(tmp_path / "model")
    monkeypatch.setattr(model.network, "forward_each", full)
    with pytest.raises(OutOfMemory, match="batch_size is 32: lower it to 5"):
        model.predict("colour", ["a red cat"] * 10)


def test_cudnn_attention_is_off_only_inside_our_passes_on_any_thread_and_when_recomputed(home):
    encoder, meeting, seen = Encoder(Pretrained(str(home / "bert"))).train(), Barrier(2), []
    encoder.pack()
    encoder.checkpoint_gradients()
    attention = encoder.model.encoder.layer[0].attention
    attention.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    encoder(batch_of(5), np.arange(5)).sum().backward()
    assert seen == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()
    attention.register_forward_pre_hook(lambda *_: [meeting.wait(60), None][1])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: encoder(batch_of(5), np.arange(5)), range(2)))
    assert not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()


def test_an_embedding_that_is_read_in_parts_gives_the_same_values_and_gradient(monkeypatch):
    table, ids = torch.nn.Embedding(9, 4, padding_idx=0).double(), torch.arange(22).view(2, 11) % 9

    def results():
        values = table(ids)
        return values, *torch.autograd.grad(values.square().sum(), table.weight)

    whole = results()
    internals.avoid_embedding_race(table)
    monkeypatch.setattr(internals, "rows_at_once", lambda _: 8)
    torch.testing.assert_close(results(), whole)
