"""Under a user's own Trainer, a resume is refused for every setting that decides the result."""

import shutil

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

import lockstep as package
from lockstep.callbacks import BestModel, Checkpointer, RunFolder
from lockstep.errors import InputError
from lockstep.mixing import Temperature
from lockstep.schema import declared
from lockstep.settings import all_fields, merged
from lockstep.storage import identity
from lockstep.tasks.spec import TaskSpec
from tests.support import corpus, encoders
from tests.support.own_trainer import trainer_of

pytestmark = pytest.mark.filterwarnings("ignore")


class Interrupted(Exception):
    pass


class Interrupt(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch.step == 1:
            raise Interrupted


class Weighted(package.Feature):
    def __init__(self, weight):
        self.weight = weight


def fit(folder, run):
    data = package.MultiTaskDataModule(run["tasks"], **run["data"])
    saver, stopper = Checkpointer(folder, 1), EarlyStopping("val/score", mode="max", **run["stopping"])
    callbacks = [Interrupt(), stopper, BestModel(folder, run["select"]), saver, RunFolder(folder)]
    trainer = trainer_of(folder, callbacks=callbacks, num_sanity_val_steps=0, **run["trainer"])
    torch.set_float32_matmul_precision(run["matmul"])
    try:
        trainer.fit(package.MultiTaskModule(data, **run["model"]), datamodule=data, ckpt_path=saver.last)
    finally:
        torch.set_float32_matmul_precision("highest")


def saved_model(home, folder, tasks, encoder):
    data = package.MultiTaskDataModule(tasks, encoder, cache_dir=home / "cache", seed=len(folder.name))
    package.MultiTaskModule(data).save(folder)
    return folder


def runs(home, folder):
    """A run with every feature on, and for each setting a change to it."""
    rows = [row | {"other": "a cat", "more": row["label"], "w": 1, "id": 1} for row in corpus.rows("colour", "train")]
    train, other = (str(corpus.write_rows(folder / f"{n}.jsonl", rows[n:])) for n in (0, 1))
    (table := folder / "table.tsv").write_text("text\tlabel\nred cat\tred\nblue dog\tblue,red\n")
    tagged = [{"id": i // 2, "sentence_id": i // 2, "text": "oslo", "label": "B-LOC"} for i in range(6)]
    a = {"kind": "classification", "train": train, "val": train}
    earlier = {"a": a, "f": a, "kept": a}
    shutil.copytree(encoders.build("bert", folder / "bert"), folder / "copy")
    first, second = (saved_model(home, folder / name, earlier, folder / "bert") for name in ("one", "three"))
    other_encoder = saved_model(home, folder / "other", earlier, encoders.build("electra", folder / "electra"))
    tasks = {
        "a": a,
        "b": {"kind": "classification", "train": train, "streaming": True},
        "c": {"kind": "multilabel", "train": str(table)},
        "d": {"kind": "tagging", "train": str(corpus.write_rows(folder / "tags.jsonl", tagged))},
        "r": {"kind": "tagging", "train": [{"text": "red cat", "label": [[0, 3, "X"]]}]},
        "e": {"kind": "classification", "train": train},
        "f": {"kind": "classification", "train": train},
        "s": {"kind": "embedding", "train": [{"q": "red", "p": "blue"}], "text": ["q", "p"]},
        "h": {"kind": "classification", "train": other, "val": 0.3},
    }
    data = {"init_from": first, "keep_tasks": True, "teacher": first, "exact": 2, "cache_dir": home / "cache"}
    data |= {"batch_size": 7, "features": [Weighted(1)]}
    base = {"tasks": tasks, "data": data, "model": {"lora_rank": 2}, "trainer": {"max_epochs": 2}}
    base |= {"stopping": {}, "select": "best", "matmul": "highest"}

    of_data = {
        "seed": {"seed": 1},
        "init_from": {"init_from": other_encoder},
        "keep_tasks": {"keep_tasks": False},
        "teacher": {"teacher": second},
        "data.split_seed": {"split_seed": 1},
        "exact": {"exact": 3},
        "protection.rehearse": {"rehearse": False},
        "protection.keep_options": {"keep_options": False},
        "model.encoder": {"encoder": folder / "copy"},
        "mixing.policy": {"mixing": "uniform"},
        "data.batch_size": {"batch_size": 5},
        "data.micro_batch_tokens": {"micro_batch_tokens": 99},
        "data.max_length": {"max_length": 9},
        "features": {"features": [Weighted(2)]},
    }
    of_model = {
        "protection.weight": {"protection_weight": 2},
        "protection.unmarked_weight": {"unmarked_weight": 1},
        "model.dropout": {"dropout": 0.2},
        "model.freeze": {"freeze": 1},
        "model.lora.rank": {"lora_rank": 3},
        "model.lora.alpha": {"lora_alpha": 3},
        "model.packed": {"packed": False},
        "model.attention": {"attention": "flash"},
        "model.kernels": {"kernels": "auto"},
        "optim._target_": {"optimizer": torch.optim.Adam},
        "optim.betas": {"optimizer_args": {"betas": (0.5, 0.9)}},
        "optim.eps": {"optimizer_args": {"eps": 1e-3}},
        "optim.schedule": {"schedule": "cosine"},
        "optim.fused": {"fused": False},
        **{f"optim.{name}": {name: 0.5} for name in ("lr", "head_lr_factor", "warmup", "weight_decay")},
    }
    of_trainer = {"precision": "32-true", "max_steps": 5, "max_epochs": 3, "val_check_interval": 2}
    of_trainer |= {"check_val_every_n_epoch": 2, "limit_train_batches": 3, "limit_val_batches": 1}
    of_trainer |= {"gradient_clip_val": 1.0}
    of_tasks = {
        "a": {"test": other, "text": "other", "label": "more", "weight": "w", "prob": 0.1},
        "b": {"kind": "multilabel", "train": other, "streaming": False, "shuffle_buffer": 3, "rows": 9},
        "c": {"separator": ",", "format": "tsv", "delimiter": "tab", "quoting": "none", "encoding": "ascii"},
        "d": {"group": "id", "options": {"constrained": False}},
        "e": {"joins": "a", "labels": corpus.COLOURS, "skip_labels": ["-1"], "class_weights": "balanced"},
        "r": {"offsets": "utf16"},
        "h": {"val": 0.5, "split_by": "text"},
    }
    texts = [{"id": colour, "text": "a cat"} for colour in corpus.COLOURS]
    of_tasks["s"] = {"queries": texts, "corpus": texts}
    of_tasks["a"] |= {"teacher": str(second), "teacher_weight": 0.2, "teacher_temperature": 3, "unlabelled": other}
    of_tasks["c"] |= {"header": True, "loss_weight": 2, "batch_size": 1, "max_length": 9, "metric": "loss"}
    of_tasks["c"] |= {"truncate": "left", "skip_rows": 1}
    of_tasks["f"] = {"out_of_scope": other}
    of_tasks["e"] |= {"label_smoothing": 0.1, "head": {"_target_": "tests.support.heads.Mlp"}}

    changes = {key: {"data": change} for key, change in of_data.items()}
    changes |= {key: {"model": change} for key, change in of_model.items()}
    changes |= {f"trainer.{name}": {"trainer": {name: value}} for name, value in of_trainer.items()}
    changes |= {f"early_stopping.{name}": {"stopping": {name: 7}} for name in ("patience", "min_delta")}
    changes |= {"trainer.tf32": {"matmul": "high"}, "checkpoint.select": {"select": "last"}}
    changes["tasks"] = {"tasks": {"g": tasks["e"]}}
    for name, keys in of_tasks.items():
        changes |= {f"tasks.{name}.{key}": {"tasks": {name: {key: value}}} for key, value in keys.items()}
    changes["tasks.e.joins"]["tasks"]["e"]["val"] = None
    return base, changes


@pytest.mark.addon("distil", "kernels", "lora", "multilabel", "raw_text", "search", "update")
def test_every_setting_that_decides_the_result_is_refused(home, tmp_path, monkeypatch):
    base, changes = runs(home, tmp_path)
    deciding = {key for key, field in all_fields() if declared(field, "affects") != "nothing"}
    deciding |= {key for key, field in all_fields(TaskSpec, "tasks.*.") if declared(field, "affects") != "nothing"}
    only_find_files = {"data.root", "glue.dir", "glue.hub"}
    only_for_train = {"folds", "fold"}  # a Trainer of your own has none
    tried = {f"tasks.*.{key.split('.')[2]}" if key.startswith("tasks.") else key for key in changes}
    assert tried == deciding - only_find_files - only_for_train

    monkeypatch.setattr(identity, "MAX_NAMED", 100)
    with pytest.raises(Interrupted):
        fit(tmp_path / "run", base)
    named_by_content = {"init_from": "content of the encoder", "teacher": "content of tasks.a.teacher"}
    named_by_content |= dict.fromkeys(("tasks.s.queries", "tasks.s.corpus"), "content of tasks.s.train")
    for key, change in changes.items():
        print(key)
        with pytest.raises(InputError, match="differs from this one") as refusal:
            fit(tmp_path / "run", merged(base, change))
        assert named_by_content.get(key, key) in str(refusal.value)

    with pytest.raises(Interrupted):  # and the layout may change
        fit(tmp_path / "run", merged(base, {"data": {"num_workers": 1}, "model": {"gradient_checkpointing": True}}))


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({"data": {"mixing": Temperature(1)}}, {"data": {"mixing": Temperature(3)}}, "the mix"),
        ({"model": {"schedule": lambda step, steps: 1.0}}, {"model": {"schedule": lambda *_: 0.5}}, "the schedule"),
    ],
)
def test_a_policy_or_a_schedule_counts_by_what_it_does(home, tmp_path, first, second, named):
    task = {"kind": "classification", "train": home / "colour.train.jsonl", "val": 0.2}
    base = {"tasks": {"a": task, "b": task | {"batch_size": 2}}, "model": {}, "trainer": {"max_epochs": 2}}
    base |= {"data": {"encoder": home / "bert", "cache_dir": home / "cache"}}
    base |= {"stopping": {}, "select": "best", "matmul": "highest"}
    with pytest.raises(Interrupted):
        fit(tmp_path, merged(base, first))
    with pytest.raises(InputError, match=f"differs from this one in the content of {named}"):
        fit(tmp_path, merged(base, second))
