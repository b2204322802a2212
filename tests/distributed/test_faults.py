"""A fault ends the whole job with its cause, leaves no process, and leaves a checkpoint that resumes."""

import re
import shutil
import socket
import subprocess

import pytest

from tests.support import corpus
from tests.support.commands import gap
from tests.support.plugins import PROBE

FAULTS = {
    "hung worker": (
        {"TROUBLE": "hang"},
        r"(?s)rank 1 stalled.*waiting for data for [^\n]*step \d+, task 'colour'.*in augment",
    ),
    "frozen rank": ({"PROBE": "SIGSTOP 6 1"}, r"no word from rank 1"),
    "killed rank": ({"PROBE": "SIGKILL 6 1"}, r"rank 1 was killed by SIGKILL"),
    "killed first rank": ({"PROBE": "SIGKILL 6 0"}, r"rank 0 was killed by SIGKILL"),
    "exception": ({"PROBE": "raise 6 1"}, r"Rank 1 failed: ZeroDivisionError: planted"),
    "full disk": ({"PROBE": "full-disk 6 0"}, r"Cannot write \S+last.ckpt: File too large"),
    "not finite": (
        {"TROUBLE": "nan"},
        r"not finite \(nan\) at step \d+, task 'colour'.*colour.train.jsonl, lines (\d+, )*5\b",
    ),
}


def options(lockstep):
    return (
        *(lockstep.tasks("colour", "pair"), "tasks.colour.kind=tests.support.plugins.Troubled", PROBE),
        *("trainer.devices=2", "data.num_workers=1", "trainer.max_steps=20", "checkpoint.every_n_steps=4"),
    )


@pytest.fixture(scope="module")
def unbroken(lockstep):
    return lockstep.train(*options(lockstep))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_job_with_its_cause(lockstep, unbroken, fault):
    environment, cause = FAULTS[fault]
    broken = lockstep.train(*options(lockstep), "timeout_s=8", ok=False, **environment)
    assert re.search(cause, broken.output), broken.output
    assert broken.output.count("Traceback") == (fault == "exception")
    broken.assert_nothing_is_left()
    assert not list(broken.dir.rglob("*.partial"))
    resumed = lockstep.train(*options(lockstep), run_dir=broken.dir)
    assert "Resuming" in resumed.output
    assert gap(resumed.weights, unbroken.weights) == 0


def test_a_slow_start_is_no_stall(lockstep, tmp_path):
    run = lockstep.train(*options(lockstep), "timeout_s=6", f"data.cache_dir={tmp_path}", TROUBLE="slow start")
    assert run.output.count("for colour: ") == 2  # each of its sets was slow to tokenise


@pytest.mark.parametrize("difference", ["optim.lr", "content of tasks.pair.train"])
def test_nodes_that_disagree_say_on_what(lockstep, tmp_path, difference):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "run_dir": tmp_path / "run"}
    other = corpus.write_rows(tmp_path / "other.jsonl", corpus.rows("pair", "train")[::-1])
    change = "optim.lr=1" if difference == "optim.lr" else f"tasks.pair.train={other}"
    common = (lockstep.tasks("pair"), "trainer.num_nodes=2")
    nodes = [
        lockstep.start_training(*common, *extra, NODE_RANK=node, **meeting) for node, extra in enumerate([[], [change]])
    ]
    first, second = (node.finish(ok=False).output for node in nodes)
    assert "Ranks 0 and 1 disagree on" in first and difference in first
    assert "disagree" not in second


@pytest.mark.root
def test_a_disk_that_really_fills(lockstep, unbroken, tmp_path):
    first = lockstep.train(*options(lockstep), ok=False, PROBE="SIGTERM 5 0")
    room = sum(file.stat().st_size + 4096 for file in first.dir.rglob("*")) + 100_000  # too little for a checkpoint
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={room}", "tmpfs", tmp_path], check=True)
    try:
        run_dir = shutil.copytree(first.dir, tmp_path / "run")
        broken = lockstep.train(*options(lockstep), run_dir=run_dir, ok=False)
        assert "last.ckpt: No space left on device" in broken.output and "Traceback" not in broken.output
        broken.assert_nothing_is_left()
        subprocess.run(["mount", "-o", "remount,size=50m", tmp_path], check=True)
        assert gap(lockstep.train(*options(lockstep), run_dir=run_dir).weights, unbroken.weights) == 0
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
