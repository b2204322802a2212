"""Updating a model: kept tasks and new labels."""

import json
import re
import shutil

import pytest
import torch
from lightning.pytorch import Callback, Trainer

import lockstep as package
from lockstep import Feature, MultiTaskDataModule, MultiTaskModule
from lockstep.addons.update.feature import KeptTasks
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.step.loss import StepLoss
from lockstep.storage.saved_model import load_network
from lockstep.tasks.batch import Batch
from tests.support import corpus
from tests.support.commands import gap
from tests.support.own_trainer import trainer_of

SHORT = ("checkpoint.select=last", "trainer.max_steps=8", "model.dropout=0.1", "mixing=round_robin")
FLOAT64 = "trainer.precision=64-true"
TEXTS = [row["text"] for row in corpus.rows("colour", "val")]


@pytest.fixture(scope="module")
def bare(trained, tmp_path_factory):
    """The model with every kind, where none of its data can be found."""
    folder = shutil.copytree(trained.dir / "model", tmp_path_factory.mktemp("bare") / "model")
    manifest = folder / "tasks.json"
    manifest.write_text(manifest.read_text().replace(".jsonl", ".gone.jsonl"))
    return folder


@pytest.fixture(scope="module")
def new_task(home):
    files = {split: str(home / f"places.{split}.jsonl") for split in ("train", "val")}
    return f"task={corpus.write_tasks(home / 'new.yaml', {'new': corpus.TASKS['places'] | files})}"


def scores(folder):
    return torch.tensor(
        [[each["scores"][c] for c in corpus.COLOURS] for each in package.load(folder).predict("colour", TEXTS, top_k=3)]
    )


@pytest.mark.addon("predict", "raw_text")
def test_with_a_frozen_encoder_kept_tasks_predict_exactly_as_before(lockstep, trained, new_task):
    run = lockstep.train(new_task, *SHORT, f"init_from={trained.dir}", "keep_tasks=true", "model.freeze=true")
    before, after = package.load(trained.dir), package.load(run.dir)
    assert after.tasks.keys() == {"new", *corpus.TASKS}
    for name in corpus.present("colour", "colours", "places"):
        assert after.predict(name, TEXTS) == before.predict(name, TEXTS)
    assert run.audit["steps"] == {"new": 8}
    assert re.search(r"\ncolour +accuracy +(\S+) +\1 +\+0.0000", run.output)
    assert re.search(r"\nnew +f1 +new ", run.output)
    state = torch.load(run.dir / "checkpoints" / "last.ckpt")["optimizer_states"][0]["state"]
    assert len(state) == 2  # the new head's weight and bias


@pytest.mark.addon("evaluate", "predict")
def test_without_their_data_kept_tasks_are_protected(lockstep, bare, new_task):
    options = (new_task, *SHORT, "trainer.max_steps=40", "optim.lr=3e-3", f"init_from={bare}", "keep_tasks=true")
    protected, exposed = lockstep.train(*options), lockstep.train(*options, "protection.weight=0")
    moved = [float((scores(run.dir) - scores(bare)).abs().mean()) for run in (protected, exposed)]
    assert moved[0] < moved[1] / 3
    assert "colour is kept without its train set" in protected.output
    assert re.search(r"\ncolour +accuracy +no validation data", protected.output)
    assert list(json.loads(evaluated(lockstep, protected))["val"]) == ["new"]


def evaluated(lockstep, run):
    lockstep.run("evaluate", "split=val", f"output={run.dir / 'again.json'}", run_dir=run.dir)
    return (run.dir / "again.json").read_text()


def test_the_drift_is_zero_until_the_encoder_moves_even_with_dropout(lockstep, bare, new_task):
    job = lockstep.job(new_task, f"init_from={bare}", "keep_tasks=true", "model.dropout=0.3")
    earlier = lockstep.job(new_task, f"init_from={bare}", "keep_tasks=true", "model.dropout=0.3").network
    del earlier.tasks["new"]
    step, *_ = next(iter(job.data.train_dataloader()))

    def loss(weight):
        kept = next(each for each in job.data.features if isinstance(each, KeptTasks))
        kept.earlier, kept.weight = earlier, weight
        return StepLoss(job.network, step, Ranks(), 0, features=[kept])(next(iter(step)))

    assert torch.isclose(loss(1e3), loss(0.0))
    job.network.encoder.model.embeddings.LayerNorm.bias.data += 0.1
    assert loss(1e3) > loss(0.0) + 1


@pytest.mark.parametrize(
    ("rehearse", "mixing", "held_on"),
    [
        (True, "round_robin", {"old"}),
        (False, "round_robin", {"new"}),
        (True, lambda sizes, step, steps: {"new": 1.0}, {"new"}),
    ],
    ids=["rehearsed", "not rehearsed", "never drawn"],
)
def test_a_kept_task_is_held_on_its_own_steps_if_it_has_any(home, tmp_path, rehearse, mixing, held_on):
    def data(name, **keys):
        task = {"kind": "classification", "train": home / "colour.train.jsonl"}
        return MultiTaskDataModule({name: task}, home / "bert", cache_dir=home / "cache", num_workers=0, **keys)

    held = set()

    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if outputs["loss"] > outputs["task_losses"][0][batch.task]:
                held.add(batch.task)

    MultiTaskModule(data("old")).save(tmp_path / "old")
    update = data("new", init_from=tmp_path / "old", keep_tasks=True, rehearse=rehearse, mixing=mixing)
    trainer = Trainer(accelerator="cpu", max_steps=6, callbacks=[Watch()], logger=False, enable_checkpointing=False)
    trainer.fit(MultiTaskModule(update, lr=1e-2, protection_weight=1e3), datamodule=update)
    assert held == held_on


def test_kept_tasks_rehearse_on_data_that_is_found(lockstep, trained, new_task):
    options = (
        new_task,
        *SHORT,
        FLOAT64,
        f"trainer.max_steps={len(corpus.TASKS) + 1}",
        f"init_from={trained.dir}",
        "keep_tasks=true",
    )
    alone = lockstep.train(*options)
    assert alone.audit["steps"] == dict.fromkeys(["new", *corpus.TASKS], 1)
    heads = {name: weight for name, weight in trained.weights.items() if name.startswith("heads.")}
    assert gap(heads, {name: alone.weights[name] for name in heads}) == 0
    assert json.loads((alone.dir / "before.json").read_text())["pair"] == pytest.approx(trained.metrics["val"]["pair"])


def test_a_kept_task_holds_out_the_rows_that_it_held_out_before(home, tmp_path):
    def data(name, seed, **keys):
        task = {"kind": "classification", "train": home / "colour.train.jsonl", "val": 0.3}
        return MultiTaskDataModule({name: task}, home / "bert", split_seed=seed, cache_dir=home / "cache", **keys)

    def train(data, folder):
        trainer = trainer_of(tmp_path, max_steps=1, enable_checkpointing=False, limit_val_batches=0)
        trainer.fit(module := MultiTaskModule(data), datamodule=data)
        module.save(folder)

    train(first := data("old", 1), tmp_path / "1")
    train(data("new", 2, init_from=tmp_path / "1", keep_tasks=True), tmp_path / "2")
    third = data("newer", 3, init_from=tmp_path / "2", keep_tasks=True)
    assert list(third.splits["val"]["old"].docs) == list(first.splits["val"]["old"].docs)
    assert list(third.splits["val"]["old"].docs) == list(third.splits["val"]["newer"].docs)
    assert list(third.splits["val"]["old"].docs) != list(data("old", 3).splits["val"]["old"].docs)


def logits(network, name, rows):
    return network.eval()(name, Batch(network.tasks[name].encode(rows))).detach()


@pytest.mark.parametrize("name", corpus.present("colour", "colours"))
def test_a_new_label_leaves_the_old_labels_logits_unchanged(lockstep, trained, name):
    job = lockstep.job(lockstep.tasks(name), f"init_from={trained.dir}", f"tasks.{name}.labels=[amber,red,green,blue]")
    rows, earlier = list(job.splits["val"][name].docs), load_network(trained.dir)
    assert torch.allclose(logits(job.network, name, rows)[:, [3, 2, 1]], logits(earlier, name, rows), rtol=0, atol=1e-6)


@pytest.mark.addon("export")
def test_a_fine_tuned_checkpoint_keeps_its_head_where_the_labels_match(lockstep, trained, tmp_path):
    lockstep.run("export", f"output={tmp_path}", run_dir=trained.dir)
    earlier = load_network(trained.dir)
    for name in corpus.present("colour", "amount", "places", "where"):
        job = lockstep.job(lockstep.tasks(name), f"model.encoder={tmp_path / name}")
        rows = list(job.splits["val"][name].docs)
        assert torch.allclose(logits(job.network, name, rows), logits(earlier, name, rows), atol=1e-4), name
    other = lockstep.job(lockstep.tasks("pair"), f"model.encoder={tmp_path / 'colour'}").network
    assert other.head("pair").model.classifier.weight.std() < 0.03


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["keep_tasks=true"], "keep_tasks needs init_from"),
        (["protection.weight=3"], "`protection` needs `keep_tasks`"),
    ],
)
def test_what_cannot_work_is_refused(lockstep, overrides, message):
    with pytest.raises(InputError, match=message):
        lockstep.job(lockstep.tasks("colour"), *overrides)


class NoDrift(Feature):
    """Before the first update, the earlier model must give the network's own logits."""

    def start(self, module):
        self.module = module
        (self.kept,) = (feature for feature in module.features if type(feature).__name__ == "KeptTasks")

    def probes(self, task, inputs):
        return self.kept.probes(task, inputs)

    def loss(self, forward):
        assert next(forward.network.parameters()).dtype == torch.bfloat16
        if self.module.global_step == 0:
            print(f"The drift is {float(self.kept.loss(forward).detach())}.")


@pytest.mark.deepspeed
def test_in_16_bits_kept_tasks_are_compared_in_16_bits(lockstep, trained):
    options = (lockstep.tasks("colour"), f"init_from={trained.dir}", "keep_tasks=true", "trainer.max_steps=2")
    options += ("protection.rehearse=false", f"features.check._target_={__name__}.NoDrift", "model.dropout=0")
    run = lockstep.train(*options, "strategy=deepspeed", "trainer.precision=bf16-mixed")
    assert "The drift is 0.0." in run.output


def test_the_new_rows_need_not_have_the_earlier_models_slices(lockstep, tmp_path):
    def with_channel(name, split):
        return [row | {"channel": "chat"} for row in corpus.rows(name, split)]

    old = corpus.write_task(tmp_path, "colour", {"kind": "classification", "slices": "channel"}, with_channel)
    first = lockstep.train(corpus.task_override(tmp_path, {"colour": old}), "trainer.max_steps=2")
    (tmp_path / "new").mkdir()
    new = corpus.write_task(tmp_path / "new", "flow", {"kind": "classification"})
    update = f"init_from={first.dir}", "keep_tasks=true", "trainer.max_steps=2"
    run = lockstep.train(corpus.task_override(tmp_path / "new", {"colour": new}), *update)
    assert json.loads((run.dir / "before.json").read_text())["colour"]["examples"] > 0
