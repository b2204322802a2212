"""With dropout on, gradients do not depend on the split, on packing, on checkpointing or on compiling."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.mixing import Draw
from lockstep.model import packing
from lockstep.model.encoder import PASS_COST
from lockstep.model.network import Network
from lockstep.tasks.batch import Batch, Example
from tests.support import corpus, encoders

KINDS = corpus.present("pair", "colours", "amount", "places", "where", "cloze")
WHOLE, SPLIT = [range(6)], [[4], [5, 0, 2], [3, 1]]
# Whatever the type and the dropout, XLM's softmax, rotary embeddings and Qwen3's norms are computed in float32.
IN_FLOAT32 = {"xlm": 1e-6, "modernbert": 1e-4, "qwen3": 1e-4}


@pytest.fixture(scope="module")
def job_of(lockstep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")

    def job(family, *overrides, kinds=KINDS):
        if not (folder / family).exists():
            encoders.build(family, folder / family)
        tasks = lockstep.tasks(*(kind for kind in kinds if kind != "cloze" or family not in encoders.WITHOUT_MASKED_LM))
        job = lockstep.job(tasks, f"model.encoder={folder / family}", "model.dropout=0.2", *overrides)
        job.network.double()
        return job

    return job


def drawn(job, name, seed=0):
    feed = job.splits["train"][name]
    return feed.load(Draw(name, len(feed), 0, 6, seed=seed))


def gradients(job, parts, network=None):
    """All forward passes come first, and the backward passes run in another thread, as they do on CUDA."""
    network = network or job.network
    network.zero_grad()
    batches = [(name, drawn(job, name).collate(part)) for name in network.tasks for part in parts]
    losses = [network.tasks[name].loss(network(name, batch), batch) for name, batch in batches]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sum(losses).backward).result()
    return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.grad is not None])


def gap(first, second):
    return (first - second).abs().max()


@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_gradients_with_dropout_do_not_depend_on_the_split_packing_or_checkpointing(job_of, family, monkeypatch):
    monkeypatch.setitem(PASS_COST, "cpu", 2)  # so that these short rows fall into several groups
    job = job_of(family)
    encoder = job.network.encoder
    if family == "deberta-v2":
        assert "relative position" in encoder.keyed_dropout_gap()
        for layer in encoder.model.encoder.layer:  # all its other masks are keyed
            layer.attention.self.pos_dropout.p = 0.0
    state = torch.get_rng_state()
    padded = gradients(job, WHOLE)
    tolerance = IN_FLOAT32.get(family, 1e-9)
    assert gap(gradients(job, SPLIT), padded) < tolerance and encoder.keyed_dropout_gap() is None
    assert torch.equal(torch.get_rng_state(), state)
    if encoder.model.supports_gradient_checkpointing:
        checkpointed = copy.deepcopy(job.network)
        checkpointed.encoder.checkpoint_gradients()
        assert gap(gradients(job, SPLIT, checkpointed), padded) < tolerance
        checkpointed.encoder.pack()
        assert gap(gradients(job, SPLIT, checkpointed), padded) < tolerance
    encoder.pack()
    assert (encoder.kernel is not None) == (family in packing.FAMILIES) and encoder.keyed_dropout_gap() is None
    assert gap(gradients(job, SPLIT), padded) < tolerance
    assert gap(gradients(job, WHOLE, job.network.eval()), padded) > 0.1


@pytest.mark.parametrize("family", ["bert", "modernbert", "gpt2", "qwen3"])
def test_padded_attention_is_torchs_own_but_for_the_mask(job_of, family):
    job = job_of(family, "model.dropout=1e-7", kinds=["places"])  # it rounds to no dropout, on the keyed path
    assert gap(gradients(job, WHOLE), gradients(job, WHOLE, job.network.eval())) < IN_FLOAT32.get(family, 1e-9)


@pytest.mark.parametrize("name", ["pair", "places"])
@pytest.mark.parametrize("own", [False, True])
def test_a_heads_masks_follow_the_example_and_not_the_other_tasks(job_of, name, own):
    head = [f"tasks.{name}.head._target_=tests.support.heads.Mlp", f"tasks.{name}.head.dropout=0.5"] * own
    job = job_of("bert", *head, kinds=["amount", name])
    network, rows = job.network, drawn(job, name)
    alone = Network(network.encoder.pretrained, {name: network.tasks[name]}, seed=0).double()
    alone.load_weights(dict(network.named_parameters()))
    network.encoder.eval(), alone.encoder.eval()
    batch = rows.collate(range(6))
    logits = network(name, batch)
    assert gap(torch.cat([alone(name, rows.collate([row])) for row in range(6)]), logits) < 1e-9
    assert gap(network(name, Batch([replace(each, key=each.key + 1) for each in batch.examples])), logits) > 1e-3


@pytest.mark.parametrize("packed", [False, True])
def test_an_examples_windows_keep_their_masks_when_parted(job_of, packed):
    network = job_of("bert", kinds=["places"]).network
    if packed:
        network.encoder.pack()
    window = network.encoder.pretrained.tokenizer.window([7, 8, 9])._replace(picks=[1, 3])

    def logits(windows, first):
        return network("places", Batch([replace(Example.of([window] * windows), key=5, first_window=first)]))

    whole = logits(3, 0)
    assert gap(torch.cat([logits(1, 0), logits(2, 1)]), whole) < 1e-9 < 1e-3 < gap(whole[:2], whole[2:4])


@pytest.mark.parametrize("mixed", [False, True])
def test_bf16_uses_the_same_masks_packed_and_padded(job_of, mixed):
    job = job_of("bert", kinds=["places"])
    network, batch = job.network, drawn(job, "places").collate(range(6))
    exact = network("places", batch)
    padded = network.to(torch.float32 if mixed else torch.bfloat16)
    packed = copy.deepcopy(network).float()
    packed.encoder.pack()
    for each in (padded, packed.to(padded.encoder.model.dtype)):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            assert (each("places", batch) - exact).norm() < 0.05 * exact.norm()
    assert (padded.eval()("places", batch) - exact).norm() > 0.3 * exact.norm()


def test_examples_with_no_key_get_new_masks_from_torchs_generator(job_of):
    network = job_of("bert", kinds=["amount"]).network
    batch = Batch([Example.of([network.encoder.pretrained.tokenizer.window([7, 8, 9])])] * 2)
    assert len(torch.cat([network("amount", batch), network("amount", batch)]).unique()) == 4


def test_a_batch_with_no_picks_trains(job_of):
    network = job_of("bert", kinds=["places"]).network
    network.encoder.pack()
    logits = network("places", Batch([replace(Example.of([network.encoder.pretrained.tokenizer.window([7])]), key=1)]))
    logits.sum().backward()
    assert logits.shape == (0, network.tasks["places"].outputs)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_layers_use_the_same_masks(job_of, monkeypatch, checkpointing):
    stock = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: stock(function, backend="aot_eager"))
    job = job_of("bert", f"model.gradient_checkpointing={checkpointing}", kinds=["places"])
    padded = gradients(job, WHOLE)
    job.network.encoder.pack(compile_mode="default")
    assert job.network.encoder.compiled and gap(gradients(job, [[0, 1, 2], [3, 4, 5]]), padded) < 1e-9


def test_copies_and_pickles_give_the_same_gradients_and_packing_twice_is_harmless(job_of, caplog):
    job = job_of("bert", "model.gradient_checkpointing=true", kinds=["pair", "cloze"])
    names = list(job.network.state_dict()), [name for name, _ in job.network.named_buffers()]
    job.network.encoder.pack()
    expected = gradients(job, WHOLE)
    for network in (job.network, copy.deepcopy(job.network), pickle.loads(pickle.dumps(job.network))):
        network.encoder.pack()
        assert network.encoder.kernel == "grouped" and torch.equal(gradients(job, WHOLE, network), expected)
        assert (list(network.state_dict()), [name for name, _ in network.named_buffers()]) == names
    assert "failed its trial" not in caplog.text


@pytest.mark.parametrize("family", sorted(packing.FAMILIES & set(encoders.FAMILIES)))
def test_the_flash_kernel_is_named_only_with_attention_dropout(job_of, monkeypatch, family):
    monkeypatch.setitem(packing.KERNELS, "flash", packing.GroupedAttention)
    for p in (0.1, 0.0):
        pretrained = job_of(family, kinds=["amount"]).network.encoder.pretrained
        key = "attention_dropout" if family in ("distilbert", "modernbert") else "attention_probs_dropout_prob"
        setattr(pretrained.config, key, p)
        encoder = Network(pretrained, {}).double().encoder
        encoder.pack("flash")
        assert encoder.kernel == "flash" and ("flash" in (encoder.keyed_dropout_gap() or "")) == bool(p)


def test_threads_in_training_mode_do_not_share_masks(job_of):
    job = job_of("bert", kinds=["places"])
    job.network.encoder.pack()
    batches = [drawn(job, "places").collate([row]) for row in np.arange(24) % 6]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda batch: job.network("places", batch), batches))
    assert all(map(torch.equal, together, [job.network("places", batch) for batch in batches]))
