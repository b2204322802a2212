"""The command line, the config files and the launchers' environments."""

import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lockstep as package
from lockstep import registry
from lockstep.config.arguments import GROUPS, parse
from lockstep.config.checking import SWEEP_GROUPS, settings_from, settings_of
from lockstep.config.composing import as_yaml
from lockstep.config.resolvers import CONF, FOLDERS
from lockstep.distributed.placement import find_layout
from lockstep.errors import InputError
from lockstep.settings import Settings
from lockstep.storage.run_folder import default_run_dir
from tests.support import corpus
from tests.support.commands import gap

OWN = {"own": {"kind": "mlm", "train": "x.txt"}}


def settings(*words, schema=Settings):
    return settings_from(parse([str(word) for word in words], "train", ""), schema)


@pytest.mark.parametrize(
    "file",
    sorted(
        {
            file
            for group in GROUPS
            if group not in SWEEP_GROUPS
            for folder in FOLDERS
            for file in folder.glob(f"{group}/*.yaml")
        }
        - {CONF / "mixing/custom.yaml"}
    ),
    ids=lambda file: file.stem,
)
def test_every_shipped_option_composes(file):
    assert settings(f"{file.parent.name}={file.stem}").tasks


def test_callbacks_is_a_group_and_a_section(tmp_path):
    own = "callbacks.own._target_=my.Callback"
    found = settings("callbacks=[ema,lr_monitor]", "callbacks.ema.decay=0.5", own, "logger=[wandb,mlflow]")
    assert (list(found.callbacks), found.callbacks["ema"]["decay"]) == (["ema", "lr_monitor", "own"], 0.5)
    assert list(found.loggers) == ["wandb", "mlflow"]
    assert settings().callbacks == settings("callbacks=null").callbacks == settings("callbacks={}").callbacks == {}
    assert settings_of(callbacks={"own": {"_target_": "my.Callback"}}) == settings(own)
    assert settings_of(callbacks=["ema", "top_k"]) == settings("callbacks=[ema,top_k]")
    (tmp_path / "config.yaml").write_text(as_yaml(found.model_dump(mode="json")))
    assert settings("--config-dir", tmp_path, "--config-name", "config") == found
    with pytest.raises(InputError, match=r"callbacks=emma is unknown\. Did you mean 'ema'"):
        settings("callbacks=[top_k,emma]")


def test_the_ready_callbacks_work_together(lockstep):
    ready = ",".join(file.stem for file in CONF.glob("callbacks/*.yaml"))
    steps = ("trainer.max_steps=5", "trainer.val_check_interval=1", "trainer.log_every_n_steps=1")
    run = lockstep.train(lockstep.tasks("pair"), f"callbacks=[{ready}]", *steps)
    assert len(list(run.dir.glob("checkpoints/top_k/*.ckpt"))) == 3
    assert "lr-" in (run.dir / "csv/metrics.csv").read_text() and "Trainable params" in run.output


@pytest.mark.parametrize(("name", "package"), [("mlflow", "mlflow"), ("comet", "comet_ml"), ("wandb", "wandb")])
def test_a_logger_whose_package_is_missing_says_what_to_install(lockstep, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"^loggers\.{name}: .*pip install.*{name}"):
        lockstep.job(lockstep.tasks("pair"), f"logger={name}")


def test_tasks_come_from_a_name_a_list_a_mix_or_a_path(tmp_path):
    own = corpus.write_tasks(tmp_path / "my tasks (1).yaml", OWN)
    assert list(settings("task=ner").tasks) == ["ner"]
    assert list(settings("task=[intent,ner]").tasks) == ["intent", "ner"]
    assert list(settings().tasks) == ["intent", "ner", "similarity"]
    assert list(settings(f"task={own}").tasks) == ["own"]
    assert list(settings(f"task=[ner,{own}]").tasks) == ["ner", "own"]
    assert list(settings("experiment=glue", "task=[rte,mrpc]").tasks) == ["rte", "mrpc"]


def test_a_mix_may_adjust_a_task_but_not_define_it_again(tmp_path):
    mix = tmp_path / "mix.yaml"
    mix.write_text("# @package _global_\ndefaults: [intent, _self_]\ntasks: {intent: {prob: 1}}")
    assert settings(f"task={mix}").tasks["intent"].prob == 1
    mix.write_text(mix.read_text().replace("prob: 1", "kind: regression"))
    with pytest.raises(InputError, match="'intent' is defined twice"):
        settings(f"task={mix}")


def test_no_key_needs_a_plus():
    found = settings("tasks.intent.prob=0.7", "strategy.stage=3", "+trainer.deterministic=true", "~tasks.ner")
    assert (found.tasks["intent"].prob, found.strategy.stage, found.trainer.deterministic) == (0.7, 3, True)
    assert "ner" not in found.tasks
    assert settings("trainer.strategy=deepspeed_stage_1").strategy.model_dump() == {"name": "deepspeed", "stage": 1}


def test_flags_may_stand_anywhere(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [train, _self_]\nseed: 7\n")
    found = settings("optim.lr=1", "--config-name", "mine", "task=ner", "--config-dir", tmp_path, "data.batch_size=3")
    assert (found.optim.lr, found.seed, found.data.batch_size) == (1, 7, 3)


@pytest.mark.parametrize("path", ["/a/données", "/a/my data (1)", "/a/b,c", "/a/it's", "/a/x=1", "/a/[b]"])
def test_any_path_is_a_value(path):
    found = settings(f"data.root={path}", f"tasks.intent.train={path}/t.csv")
    assert (str(found.data.root), found.tasks["intent"].train) == (path, f"{path}/t.csv")


@pytest.mark.addon("predict")
@given(st.lists(st.sampled_from([*"a1 ,'[]\\é", "${oc.env:HOME}", "null"]), max_size=5).map("".join))
def test_typed_text_stays_text(text):
    from lockstep.addons.predict.command import PredictSettings

    found = settings(f"text=.{text}", f"pair=.{text}", schema=PredictSettings)
    assert found.text == found.pair == f".{text}"


def test_a_users_file_with_a_shipped_name_wins_and_says_so(tmp_path, caplog):
    (tmp_path / "task").mkdir()
    corpus.write_tasks(tmp_path / "task" / "mixed.yaml", OWN)
    with caplog.at_level("INFO"):
        assert list(settings("--config-dir", tmp_path, "task=mixed").tasks) == ["own"]
    assert "in place of the shipped task/mixed.yaml" in caplog.text


def test_a_policy_beside_every_prob_warns(caplog):
    settings("task=ner", "tasks.ner.prob=1")
    assert not caplog.text
    settings("task=ner", "tasks.ner.prob=1", "mixing=uniform")
    assert "no effect" in caplog.text


def test_a_users_policy_by_import_path(lockstep):
    policy = ("mixing=tests.support.plugins.first_then_rest", "mixing.until=0.25")
    plan = lockstep.job(lockstep.tasks("colour", "pair"), *policy, "trainer.max_steps=8").plan
    assert [draw.task for draw in plan] == ["colour"] * 2 + ["pair"] * 6


def test_steps_and_epochs(lockstep):
    tasks = (lockstep.tasks("colour", "pair"), "tasks.pair.batch_size=4", "trainer.max_epochs=2")
    job = lockstep.job(*tasks, "trainer.check_val_every_n_epoch=1")
    assert (len(job.plan), job.val_every) == (2 * (3 + 5), 8)
    job = lockstep.job(*tasks, "trainer.max_steps=50", "trainer.val_check_interval=0.5")
    assert (len(job.plan), job.val_every) == (50, 4)
    assert len(lockstep.job(*tasks, "trainer.limit_train_batches=3").plan) == 6


def test_the_folder_of_a_slurm_job_survives_a_requeue(monkeypatch):
    assert default_run_dir("") != default_run_dir("")
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    first = default_run_dir(settings().digest())
    assert (
        first == default_run_dir(settings("data.cache_dir=x").digest()) != default_run_dir(settings("seed=1").digest())
    )
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "40")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    assert first.name.startswith("job-42-") and default_run_dir("").name.startswith("job-40_2-")


def test_the_layout_follows_srun_and_refuses_what_contradicts_it(monkeypatch):
    step = {"STEP_ID": 0, "NTASKS": 8, "NNODES": 2, "PROCID": 5, "LOCALID": 1}
    monkeypatch.setattr(
        os, "environ", os.environ | {f"SLURM_{k}": str(v) for k, v in step.items()} | {"MASTER_ADDR": "a"}
    )
    layout = find_layout(settings(), visible_gpus=4)
    assert (layout.nodes, layout.devices, layout.rank, layout.gpus) == (2, 4, 5, (0, 1, 2, 3))
    for override, message in [
        ("trainer.devices=2", "--ntasks-per-node=2"),
        ("trainer.num_nodes=1", "trainer.num_nodes is 1"),
        ("strategy=ddp_spawn", "Use strategy=ddp"),
    ]:
        with pytest.raises(InputError, match=message):
            find_layout(settings(override), visible_gpus=4)
    with pytest.raises(InputError, match="--gpus-per-task"):
        find_layout(settings(), visible_gpus=1)


def test_ranks_share_one_default_folder_whose_config_repeats_the_run(lockstep, tmp_path):
    words = [*lockstep.defaults, lockstep.tasks("pair"), "trainer.max_steps=2", "trainer.devices=2"]
    first = lockstep.run("train", *words, cwd=tmp_path)
    (first.dir,) = (tmp_path / "outputs").iterdir()
    written = {file.name for file in first.dir.iterdir()}
    assert written >= {
        "config.yaml",
        "provenance.json",
        "audit.json",
        "metrics.json",
        "train.log",
        "csv",
        "tensorboard",
    }
    assert "torch" in json.loads((first.dir / "provenance.json").read_text())["versions"]
    again = lockstep.run("train", "--config-dir", first.dir, "--config-name", "config", run_dir=tmp_path / "again")
    assert gap(first.weights, again.weights) == 0


def test_help_and_version(lockstep):
    assert package.__version__ in lockstep.run("--version").output
    for command in ("train", *registry.entries("commands")):
        assert command in lockstep.run("--help").output
        assert f"lockstep {command} " in lockstep.run(command, "--help").output
