"""Kills, signals and resizing cost a few steps and nothing else."""

import csv
import os
import shutil
import signal

import psutil
import pytest
import torch

from lockstep.errors import InputError
from lockstep.storage.checkpoints import LAST, load_checkpoint
from tests.support import corpus
from tests.support.commands import gap, wait_for
from tests.support.plugins import PROBE

RUN = ("trainer.max_steps=24", "trainer.val_check_interval=8", "checkpoint.every_n_steps=4", PROBE)
THREE = (*RUN, "trainer.devices=3", "data.num_workers=1", "data.micro_batch_size=2", "checkpoint.keep=2")
THREE += ("trainer.limit_val_batches=1",)


def small(lockstep):
    return (*RUN, lockstep.tasks("colour", "flow"), "trainer.devices=2", "data.num_workers=1")


@pytest.fixture(scope="module")
def unbroken(lockstep):
    return lockstep.train(*small(lockstep))


def saved_step(run):
    return load_checkpoint(run.dir / LAST)["global_step"]


def logged(run):
    with (run.dir / "csv" / "metrics.csv").open() as file:
        return [{k: v for k, v in row.items() if not k.startswith("speed/")} for row in csv.DictReader(file)]


def assert_same_run(run, other):
    assert gap(run.weights, other.weights) == 0
    assert gap(*(load_checkpoint(each.dir / LAST)["state_dict"] for each in (run, other))) == 0
    assert run.metrics == other.metrics
    assert [row for row in logged(run) if not row["lr"]] == [row for row in logged(other) if not row["lr"]]
    for mine, theirs in zip(run.audit["ranks"], other.audit["ranks"], strict=True):
        assert (mine["examples"], mine["tokens"]) == (theirs["examples"], theirs["tokens"])


def test_the_csv_log_is_written_as_the_run_goes(lockstep):
    options = (lockstep.tasks("pair"), "trainer.max_steps=24", "trainer.log_every_n_steps=2", PROBE)
    run = lockstep.train(*options, ok=False, PROBE="kill-all 7 0")
    assert not (run.dir / LAST).exists()
    assert [row["step"] for row in logged(run)] == ["2", "4", "6"]


def test_killed_twice_on_three_ranks_with_dropout_ends_bit_identical(lockstep):
    first = lockstep.train(*THREE, ok=False, PROBE="kill-all 10 1")
    assert saved_step(first) == 8
    lockstep.train(*THREE, run_dir=first.dir, ok=False, PROBE="kill-all 15 2")
    last, whole = lockstep.train(*THREE, run_dir=first.dir), lockstep.train(*THREE)
    assert_same_run(last, whole)
    assert logged(last) == logged(whole)
    assert (last.dir / "train.log").read_text().count("Resuming") == 2
    kept = sorted(file.name for file in (last.dir / "checkpoints").iterdir())
    assert kept == ["last.ckpt", "step-000000020.ckpt", "step-000000024.ckpt"]


def test_each_signal_to_any_rank_saves_and_leaves(lockstep, unbroken):
    folder = lockstep.new_folder()
    for probe, step, code in [
        ("SIGTERM 1 1", 2, 143),
        ("SIGUSR1 4 0", 5, 138),
        ("SIGINT 7 1", 8, 130),  # a validation is due, and is owed
        ("term-all 10 0", 11, 143),  # the workers get it too
        ("term-in-validation 16 1", 16, 143),
        ("term-in-validation 24 0", 24, 143),
    ]:
        run = lockstep.train(*small(lockstep), run_dir=folder, ok=False, PROBE=probe)
        assert (saved_step(run), run.code) == (step, code), run.output
        assert "Traceback" not in run.output and "Error" not in run.output
        run.assert_nothing_is_left()
    assert_same_run(lockstep.train(*small(lockstep), run_dir=folder), unbroken)


def test_a_live_job_keeps_its_folder_and_passes_signals_to_its_ranks(lockstep, unbroken):
    live = lockstep.start_training(*small(lockstep), PROBE="pause 5 1")
    wait_for((live.dir / "paused").exists, "the first job")
    assert "another job is running" in lockstep.train(*small(lockstep), run_dir=live.dir, ok=False).output
    os.kill(live.pid, signal.SIGTERM)
    (live.dir / "paused").unlink()
    assert live.finish(ok=False).code == 143
    assert_same_run(lockstep.train(*small(lockstep), run_dir=live.dir), unbroken)


def test_killing_the_launcher_ends_its_ranks(lockstep):
    live = lockstep.start_training(*small(lockstep), PROBE="pause 1 1")
    wait_for((live.dir / "paused").exists, "the job")
    os.kill(live.pid, signal.SIGKILL)
    live.finish(ok=False).assert_nothing_is_left()


def test_sigusr1_during_imports_waits_for_the_first_step(lockstep):
    run = lockstep.start_training(*RUN, lockstep.tasks("colour"), launcher=["-m"])
    wait_for(lambda: any("torch" in part.path for part in psutil.Process(run.pid).memory_maps()), "torch to load")
    os.kill(run.pid, signal.SIGUSR1)
    assert (run.finish(ok=False).code, saved_step(run)) == (138, 1)


def test_a_finished_run_is_reported_and_left_alone(lockstep, unbroken):
    def stamps():
        return {file: file.stat().st_mtime_ns for file in unbroken.dir.rglob("*")}

    before = stamps()
    again = lockstep.train(*small(lockstep), "trainer.devices=1", run_dir=unbroken.dir)
    assert "has finished" in again.output and "accuracy" in again.output
    assert stamps() == before


def test_changed_settings_or_data_are_refused_by_name(lockstep, unbroken, tmp_path):
    def refusal(*overrides):
        return lockstep.train(*small(lockstep), "trainer.devices=1", *overrides, run_dir=unbroken.dir, ok=False).output

    assert "optim.lr (0.001 against 0.002)" in refusal("optim.lr=2e-3")
    other = corpus.write_rows(tmp_path / "other.jsonl", corpus.rows("colour", "train")[1:])
    assert "content of tasks.colour.train" in refusal(f"tasks.colour.train={other}")


def test_the_runs_own_checkpoint_wins_over_ckpt_path(lockstep, unbroken, tmp_path):
    source = lockstep.train(*small(lockstep), ok=False, PROBE="SIGTERM 2 0")
    options = (*small(lockstep), f"ckpt_path={shutil.copy(source.dir / LAST, tmp_path)}")
    first = lockstep.train(*options, ok=False, PROBE="SIGTERM 5 0")
    last = lockstep.train(*options, run_dir=first.dir)
    assert "after step 3" in first.output and "after step 6" in last.output
    assert_same_run(last, unbroken)


def test_early_stopping_is_agreed_and_kept_across_a_resume(lockstep):
    options = (
        *small(lockstep),
        "trainer.val_check_interval=2",
        "early_stopping.patience=3",
        "early_stopping.min_delta=9",
    )
    first = lockstep.train(*options, ok=False, PROBE="SIGTERM 4 0")
    last = lockstep.train(*options, run_dir=first.dir)
    assert "Stopping early at step 8" in last.output
    assert sum(last.audit["steps"].values()) == 8


def test_a_callback_on_one_rank_finishes_the_run_at_the_end_of_its_step(lockstep):
    stats = "callbacks.stats._target_=lightning.pytorch.callbacks.DeviceStatsMonitor"
    run = lockstep.train(*small(lockstep), "data.micro_batch_size=2", stats, PROBE="should-stop 2 1")
    assert run.metrics["step"] == sum(run.audit["steps"].values()) == 3


def test_a_checkpoint_never_runs_pickled_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "state_dict": Planted()}, tmp_path / "bad.ckpt")
    with pytest.raises(InputError, match="more than tensors"):
        load_checkpoint(tmp_path / "bad.ckpt")
    assert not (tmp_path / "ran").exists()
