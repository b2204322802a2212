"""Every family: packed or padded, with gradient checkpointing, saved, and exported."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import pipeline

import lockstep as package
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.mixing import Draw
from lockstep.model import packing
from lockstep.model.dropout import dropout
from lockstep.model.heads import output_scale
from lockstep.storage.saved_model import load_network, save_description, save_weights
from lockstep.tasks.batch import Batch, Example
from tests.support import corpus, encoders

KINDS = corpus.present("pair", "colours", "amount", "places", "where", "cloze")
NO_CHECKPOINTING = {"albert", "mpnet", "xlm", "xlnet"}
STOCK_LOGITS = """
import json, sys, torch, transformers
worst = 0.0
for folder, auto_class, texts, picks, expected in json.load(open(sys.argv[1])):
    model, found = getattr(transformers, auto_class).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"], (folder, found)
    output = model(**transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt"))
    logits = torch.stack([output.start_logits, output.end_logits], -1) if "start_logits" in output else output.logits
    worst = max(worst, float(((logits[0, picks] if picks else logits) - torch.tensor(expected)).abs().max()))
assert "lockstep" not in sys.modules
print(worst)
"""


@pytest.fixture(scope="module")
def job_of(lockstep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")

    def job(family, *overrides):
        if not (folder / family).exists():
            encoders.build(family, folder / family)
        kinds = [kind for kind in KINDS if kind != "cloze" or family not in encoders.WITHOUT_MASKED_LM]
        return lockstep.job(lockstep.tasks(*kinds), f"model.encoder={folder / family}", "model.dropout=0", *overrides)

    return job


def gradients(job, parts):
    network = job.network.double()
    network.zero_grad()
    for name, feed in job.splits["train"].items():
        whole = feed.load(Draw(name, len(feed), 0, 6, seed=0))
        for batch in map(whole.collate, parts):
            feed.task.loss(network(name, batch), batch).backward()
    return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.grad is not None])


@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_gradients_do_not_depend_on_the_split_packing_or_checkpointing(job_of, family, caplog):
    job = job_of(family)
    padded = gradients(job, [range(6)])
    with caplog.at_level("INFO"):
        job.network.encoder.pack()
    assert (
        (job.network.encoder.kernel is not None) == (family in packing.FAMILIES) == ("runs padded" not in caplog.text)
    )
    if family in NO_CHECKPOINTING:
        with pytest.raises(InputError, match="does not have it"):
            job.network.encoder.checkpoint_gradients()
    else:
        job.network.encoder.checkpoint_gradients()
    tolerance = 1e-4 if family in ("modernbert", "qwen3") else 1e-9
    assert (gradients(job, [[0], [1, 2, 3, 4, 5]]) - padded).abs().max() < tolerance < 0.1 < padded.abs().max()


@pytest.mark.addon("export")
def test_saved_and_exported_models_give_the_same_logits_without_lockstep(job_of, tmp_path):
    from lockstep.addons.export.huggingface import export_task

    texts = {"pair": ["red cats", "a dog"], "amount": ["very old", "a"], "where": ["where?", "near oslo"]}
    texts |= {"colours": ["blue"], "places": ["new cats walking"], "cloze": ["the [MASK] dog"]}
    cases = []
    for family in encoders.FAMILIES:
        network = job_of(family).network.eval()
        for name in network.tasks:  # so that no two heads, and no pooler, are as they were loaded
            for part in network.head(name).own:
                network.head(name).model.get_parameter(part).data.normal_(std=0.2)
        save_description(network, tmp_path / family, seed=0)
        save_weights({name: weight.detach() for name, weight in network.named_parameters()}, tmp_path / family, {})
        loaded = load_network(tmp_path / family)
        network.encoder.pack()
        for name, task in network.tasks.items():
            doc = Doc.from_words(texts[name][0].split()) if name == "places" else Doc(tuple(texts[name]))
            batch = Batch(task.encode([doc]))
            factor, offset = output_scale(task) if name == "amount" else (1, 0)
            logits = network(name, batch) * factor + offset
            if name == "amount" and family in encoders.DECODERS:
                with pytest.raises(InputError, match="has no bias"):
                    export_task(loaded, name, tmp_path / "refused", family, {})
                continue
            export_task(loaded, name, tmp_path / f"{family}-{name}", family, {})
            auto_class = network.head(name).auto_class.__name__
            cases.append(
                [str(tmp_path / f"{family}-{name}"), auto_class, texts[name], batch.picks.tolist(), logits.tolist()]
            )
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    result = subprocess.run(
        [sys.executable, "-c", STOCK_LOGITS, tmp_path / "cases.json"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    assert float(result.stdout) < 1e-5


def test_masked_lm_is_refused_on_xlnet_and_announced_without_a_pretrained_head(lockstep, tmp_path, caplog):
    with pytest.raises(InputError, match="xlnet family has no masked lm head"):
        lockstep.job(lockstep.tasks("cloze"), f"model.encoder={encoders.build('xlnet', tmp_path / 'xlnet')}")
    with caplog.at_level("INFO"):
        assert not lockstep.job(lockstep.tasks("cloze")).network.new_parameters()
        assert "no masked-LM head" not in caplog.text
        lockstep.job(lockstep.tasks("cloze"), f"model.encoder={encoders.build('roberta', tmp_path / 'roberta')}")
    assert "no masked-LM head" in caplog.text


def test_no_model_asks_the_hub_for_kernels(job_of):
    models = [module for module in job_of("bert").network.modules() if hasattr(module, "use_kernels")]
    assert len(models) == 1 + len(KINDS) and not any(model.use_kernels for model in models)


def test_adamw_is_never_told_to_run_one_tensor_at_a_time(lockstep):
    model = lockstep.job(lockstep.tasks("pair")).model
    for fused in (False, True):
        defaults = model.optimization.build(model.network, [], fused).defaults
        assert (defaults["fused"], defaults["foreach"]) == (fused or None, None)


def test_the_length_limit_is_the_models_own(job_of):
    assert [job_of(family).network.tasks["pair"].max_length for family in ("bert", "roberta", "xlnet")] == [48, 47, 512]


def test_a_wrong_packed_result_is_caught_and_padding_takes_over(job_of, monkeypatch, caplog):
    job = job_of("bert")
    before = gradients(job, [range(6)])
    monkeypatch.setitem(
        packing.KERNELS, "grouped", lambda batch, lengths: packing.GroupedAttention(batch, lengths.sum(keepdims=True))
    )
    job.network.encoder.pack()
    assert "failed its trial" in caplog.text
    assert torch.equal(gradients(job, [range(6)]), before)


def test_a_family_that_cannot_be_packed_computes_little_padding_and_names_what_it_ignores(job_of, caplog):
    model, shapes = job_of("mpnet").network.encoder, []
    model.pack(compile_mode="default")
    assert "model.compile has no effect" in caplog.text and model.mode == "padded, in groups of similar length"
    model.model.register_forward_pre_hook(lambda _, __, keys: shapes.append(keys["input_ids"].shape), with_kwargs=True)
    batch = Batch([Example.of([model.pretrained.tokenizer.window([7] * length)]) for length in [3, 40] * 8])
    model(batch, batch.starts)
    assert shapes == [(8, 42), (8, 5)]


@pytest.mark.addon("export", "predict")
@pytest.mark.parametrize("family", encoders.DECODERS)
def test_a_decoder_trains_reads_the_last_token_and_exports_with_a_padding_token(lockstep, tmp_path, family):
    from lockstep.addons.export.huggingface import export_task

    options = (lockstep.tasks("colour", "pair", "places"), f"model.encoder={encoders.build(family, tmp_path / 'e')}")
    run = lockstep.train(*options, "trainer.max_steps=3", "trainer.devices=2")
    assert "depend on the layout" not in run.output and "Warning" not in run.output
    texts = ["the red", "the blue cat", "the dog"]
    *found, empty = package.load(run.dir).predict("colour", [*texts, ""])
    assert len({each["score"] for each in (*found, empty)}) == 4
    export_task(load_network(run.dir), "colour", tmp_path / "export", family, {})
    stock = pipeline("text-classification", str(tmp_path / "export"))(texts, batch_size=3)
    assert [each["score"] for each in stock] == pytest.approx([each["score"] for each in found], abs=1e-5)


def test_attention_costs_what_each_sequence_needs():
    lengths = np.array([500, 8, 9, 10, 120, 118] * 5)
    computed = sum(len(group) * lengths[group].max() ** 2 for group in packing.similar_lengths(lengths))
    assert computed < 1.02 * (lengths**2).sum()


def test_attention_dropout_stays_on_when_packed(job_of):
    job = job_of("bert")
    job.network.encoder.pack()
    without = gradients(job, [range(6)])
    job.network.encoder.model.encoder.layer[0].attention.self.dropout.p = 1e-7  # rounds to none, by the other path
    assert (gradients(job, [range(6)]) - without).abs().max() < 1e-9
    job.network.encoder.model.encoder.layer[0].attention.self.dropout.p = 0.5
    assert (gradients(job, [range(6)]) - without).abs().max() > 1e-3


def test_the_cpus_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = dropout(torch.ones(1001, 999), 0.1)
    assert (float((kept == 0).float().mean()), float(kept.mean())) == pytest.approx((0.1, 1.0), abs=2e-3)


def test_the_flash_kernel_is_given_each_sequences_bounds(job_of, monkeypatch):
    def on_the_cpu(query, key, value, edges, _, longest, __, dropout, causal, debug, scale):
        lengths = edges.diff().tolist()
        assert edges.dtype == torch.int32 and longest == max(lengths) and not causal
        parts = zip(*(part.transpose(0, 1).split(lengths, 1) for part in (query, key, value)), strict=True)
        outputs = [torch.nn.functional.scaled_dot_product_attention(*part, scale=scale) for part in parts]
        return [torch.cat(outputs, 1).transpose(0, 1)]

    arguments = [argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    assert arguments[3:11] == [
        "cum_seq_q",
        "cum_seq_k",
        "max_q",
        "max_k",
        "dropout_p",
        "is_causal",
        "return_debug_mask",
        "scale",
    ]
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", on_the_cpu)
    job = job_of("bert")
    padded = gradients(job, [range(6)])
    job.network.encoder.pack("flash")
    assert job.network.encoder.kernel == "flash"
    assert (gradients(job, [range(6)]) - padded).abs().max() < 1e-9


def test_compiled_layers_on_bucketed_packs_give_the_same_gradients(job_of, monkeypatch):
    stock = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: stock(function, backend="aot_eager"))
    job = job_of("bert")
    padded = gradients(job, [range(6)])
    job.network.encoder.pack(compile_mode="default")
    assert job.network.encoder.compiled
    assert (gradients(job, [range(6)]) - padded).abs().max() < 1e-9
    assert len({packing.bucket(tokens) for tokens in range(513, 4097)}) == 12
