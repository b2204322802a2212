"""Ports under SLURM, whose variables are set by hand here, and Weights & Biases offline."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep.distributed.ports import published_port, reserved_port
from lockstep.errors import LockstepError
from tests.support.commands import gap
from tests.support.plugins import PROBE


def test_a_reserved_port_is_given_to_nobody_else():
    with reserved_port() as port, socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))


def test_a_requeued_job_ignores_and_removes_the_port_of_its_killed_try(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    (tmp_path / ".lockstep-job-7-try-0-step-0-port-1").touch()
    folders = [tmp_path / "missing", tmp_path]
    with pytest.raises(LockstepError, match="set MASTER_PORT"), published_port(1, folders, 0.01):
        pass
    with ThreadPoolExecutor() as pool:
        found = pool.submit((waiting := published_port(1, folders, 60)).__enter__)
        with published_port(0, folders, 60) as port:
            assert found.result() == port != 1
        waiting.__exit__(None, None, None)
    assert not list(tmp_path.iterdir())


def test_two_jobs_on_a_node_meet_at_their_own_ports(lockstep, tmp_path):
    def start(job, rank):
        step = {"JOB_ID": job, "STEP_ID": 0, "NTASKS": 2, "NNODES": 1, "PROCID": rank, "LOCALID": rank}
        options = (lockstep.tasks("pair"), "trainer.max_steps=2", f"seed={job}")
        slurm = {f"SLURM_{key}": value for key, value in step.items()}
        return lockstep.start_training(*options, run_dir=tmp_path / str(job), cwd=tmp_path, **slurm)

    # Any rule that takes the port from the id has such a pair. These two are one for ids modulo 12,000.
    ranks = [start(job, rank) for rank in (1, 0) for job in (5, 12_005)]
    *_, first, second = [rank.finish() for rank in ranks]
    assert [len(run.audit["ranks"]) for run in (first, second)] == [2, 2] and gap(first.weights, second.weights) > 0
    assert not list(tmp_path.rglob(".lockstep-job-*"))


@pytest.mark.wandb
def test_a_resumed_job_continues_its_one_wandb_run(lockstep):
    options = (lockstep.tasks("pair"), "logger=wandb", "loggers.wandb.offline=true", PROBE)
    options += ("trainer.max_steps=6", "trainer.log_every_n_steps=1")
    stopped = lockstep.train(*options, ok=False, PROBE="SIGTERM 3 0", WANDB_ERROR_REPORTING="false")
    lockstep.train(*options, run_dir=stopped.dir, WANDB_ERROR_REPORTING="false")
    first, second = sorted(stopped.dir.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{(stopped.dir / 'wandb_id.txt').read_text().strip()}.wandb"
    assert logged_steps(first) + logged_steps(second) == [1, 2, 3, 4, 5, 6]
    assert exit_codes(first) == exit_codes(second) == [0]


@pytest.mark.wandb
def test_a_crashed_run_is_marked_as_failed_in_wandb(lockstep):
    options = (lockstep.tasks("pair"), "logger=wandb", "loggers.wandb.offline=true", PROBE, "trainer.max_steps=3")
    crashed = lockstep.train(*options, ok=False, PROBE="raise 1 0", WANDB_ERROR_REPORTING="false")
    (file,) = crashed.dir.glob("wandb/offline-run-*/*.wandb")
    assert "planted" in crashed.output and exit_codes(file) == [1]


def exit_codes(file):
    return [record.exit.exit_code for record in records(file) if record.HasField("exit")]


def logged_steps(file):
    rows = [{item.key or item.nested_key[0]: item.value_json for item in each.history.item} for each in records(file)]
    return [int(row["trainer/global_step"]) for row in rows if "lr" in row]


def records(file):
    """The records in an offline run's file: a header of 7 bytes, then records with their own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, record = file.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) and left < 7:  # the rest of a block
            place += left
        size, part = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        record, place = record + content[place + 7 : place + 7 + size], place + 7 + size
        if part in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""
