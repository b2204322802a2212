"""Which weights train: frozen layers, and adapters. Also which layers have dropout."""

import re

import pytest
import torch
from safetensors.torch import load_file

from lockstep import Doc, MultiTaskDataModule, MultiTaskModule
from lockstep.errors import InputError
from lockstep.storage.saved_model import load_network
from lockstep.tasks.batch import Batch
from tests.support import corpus, encoders
from tests.support.needs import with_addon

SHORT = ("checkpoint.select=last", "trainer.max_steps=8", "model.dropout=0.1", "mixing=round_robin")
FLOAT64 = "trainer.precision=64-true"
TEXTS = [row["text"] for row in corpus.rows("colour", "val")]


def logits(network, name, rows):
    return network.eval()(name, Batch(network.tasks[name].encode(rows))).detach()


PARTS = {"frozen": ["model.freeze=1"], "lora": ["model.lora.rank=2"]}


@pytest.fixture(
    scope="module", params=["frozen", pytest.param("lora", marks=[pytest.mark.lora, pytest.mark.addon("lora")])]
)
def partly(request, lockstep):
    options = (lockstep.tasks("colour", "cloze"), *SHORT, *PARTS[request.param])
    return request.param, options, lockstep.train(*options, FLOAT64)


def test_only_the_chosen_weights_change_and_the_model_is_plain(home, partly):
    part, _, run = partly
    start = {
        name.removeprefix("bert."): weight for name, weight in load_file(home / "bert" / "model.safetensors").items()
    }
    ours = {name.removeprefix("encoder.model."): w for name, w in run.weights.items() if name.startswith("encoder.")}
    changed = {name for name, weight in ours.items() if not torch.equal(weight.float(), start[name])}
    if part == "frozen":
        assert changed == {name for name in ours if ".layer.1." in name}
    else:
        assert changed == {name for name in ours if ".layer." in name and ours[name].dim() == 2}
        assert {int(torch.linalg.matrix_rank(ours[name] - start[name], atol=1e-10)) for name in changed} == {2}
    module = MultiTaskModule.load_from_checkpoint(run.dir / "checkpoints" / "last.ckpt")
    rows = [Doc((text,)) for text in TEXTS]
    assert torch.allclose(
        logits(module.network, "colour", rows), logits(load_network(run.dir), "colour", rows), atol=1e-9
    )


@pytest.mark.parametrize("family", ["distilbert", "modernbert", "gpt2", "xlm"])
@pytest.mark.lora
@pytest.mark.addon("lora")
def test_other_families_freeze_their_lower_layers_and_merge_their_adapters(home, tmp_path, family):
    task = {"kind": "classification", "train": home / "colour.train.jsonl"}
    data = MultiTaskDataModule({"t": task}, encoders.build(family, tmp_path / family), cache_dir=home / "cache")
    module = MultiTaskModule(data, freeze=1, lora_rank=2)
    trained = {name: each for name, each in module.network.encoder.named_parameters() if each.requires_grad}
    assert trained and all(".lora_" in name and ".1." in name for name in trained)
    for parameter in trained.values():
        torch.nn.init.normal_(parameter, std=0.1)
    module.save(tmp_path / "model")
    rows = [Doc((text,)) for text in TEXTS]
    assert torch.allclose(
        logits(module.network, "t", rows), logits(load_network(tmp_path / "model"), "t", rows), atol=1e-5
    )


def test_a_finished_run_that_is_asked_for_more_steps_says_how_to_train_on(lockstep, partly):
    _, options, run = partly
    again = lockstep.train(*options, FLOAT64, "trainer.max_steps=20", run_dir=run.dir, ok=False)
    assert f"give init_from={run.dir}." in again.output


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2"])
def test_by_default_only_the_hidden_states_have_dropout(home, tmp_path, family):
    task = {"kind": "tagging", "train": home / "places.train.jsonl"}
    data = MultiTaskDataModule({"t": task}, encoders.build(family, tmp_path / family), cache_dir=home / "cache")

    def active(**keys):
        modules = MultiTaskModule(data, **keys).network.named_modules()
        return {name for name, module in modules if isinstance(module, torch.nn.Dropout) and module.p}

    hidden, own = active(), active(dropout=None)
    turned_off = {name for name in own if re.search(r"^heads|(self|attention)\.dropout|attn_dropout", name)}
    assert hidden == own - turned_off and hidden and len(turned_off) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.freeze=9"], "the encoder has 2 layers"),
        with_addon("lora", ["model.freeze=true", "model.lora.rank=2"], "leaves no layer to adapt"),
        with_addon("lora", ["model.lora.alpha=3"], "model.lora: `alpha` needs `rank`"),
    ],
)
def test_what_cannot_work_is_refused(lockstep, overrides, message):
    with pytest.raises(InputError, match=message):
        lockstep.job(lockstep.tasks("colour"), *overrides)
