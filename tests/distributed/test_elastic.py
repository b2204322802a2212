"""`scripts/elastic.sh` on nodes that come and go. The run ends as an unbroken one does."""

import csv
import ctypes
import os
import re
import signal
import subprocess

import pytest
import torch.distributed as dist

from lockstep.commands.cli import main
from lockstep.distributed.elastic import OWN_STORE, PORT_KEY, meet
from lockstep.distributed.launch import layout_of
from lockstep.distributed.layout import Layout
from lockstep.distributed.ports import reserved_port
from lockstep.errors import InputError
from lockstep.files import write_text
from lockstep.storage.run_folder import default_run_dir
from tests.support.commands import ROOT, wait_for
from tests.support.nodes import running_nodes
from tests.support.plugins import PROBE

CLONE_NEWNS = 0x20000
SCRIPT = ROOT / "scripts" / "elastic.sh"
HOST = "node2"  # torchrun numbers the nodes by their names, so node1 takes rank 0 from it
TORCHRUN = ("--nproc-per-node=1", "--rdzv-conf=last_call_timeout=2,keep_alive_interval=2,keep_alive_max_attempt=4")
RUN = ("exact=2", "mixing=round_robin", "data.micro_batch_tokens=40", "trainer.max_steps=42", "timeout_s=60")
RUN += ("checkpoint.every_n_steps=4", "trainer.val_check_interval=10", "trainer.log_every_n_steps=1")


@pytest.fixture
def nodes(tmp_path):
    with running_nodes(tmp_path) as nodes:
        yield nodes


def logged_rows(run):
    """All but the timings."""
    with (run.dir / "csv" / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{key: value for key, value in row.items() if value and not key.startswith("speed/")} for row in rows]


def hash_of(run):
    (found,) = re.findall(r"SHA-256 of the weights: (\w+)", (run.dir / "train.log").read_text())
    return found


@pytest.mark.root
@pytest.mark.namespaces
def test_a_run_outlives_every_change_of_its_nodes(lockstep, nodes, tmp_path):
    run_dir, paced = tmp_path / "run", ("callbacks.paced._target_=tests.support.paced.Paced",)
    command = (SCRIPT, HOST, "test", *TORCHRUN, *lockstep.defaults, *RUN, *paced, f"callbacks.paced.folder={tmp_path}")

    def start(node):
        return nodes.start(node, *command, f"run_dir={run_dir}", run_dir=run_dir, **lockstep.environment)

    def allow(step):
        write_text(tmp_path / "limit", str(step))

    def wait_until(ranks, step):
        """Until each of that many ranks waits at a step that matches."""

        def have_arrived():
            assert host.poll() is None, host.output
            return all(any(tmp_path.glob(f"rank-{rank}-of-{ranks}-at-{step}")) for rank in range(ranks))

        wait_for(have_arrived, f"{ranks} ranks at step {step}")

    def resumed_steps():
        return list(map(int, re.findall(r"Resuming after step (\d+)", (run_dir / "train.log").read_text())))

    allow(1)
    host = start(HOST)
    unbroken = lockstep.train(*RUN)
    wait_until(ranks=1, step=1)

    # Two nodes join, which makes more ranks than pieces. No step is lost, though no checkpoint was due.
    first, _ = start("node1"), start("node3")
    wait_until(ranks=3, step="*")
    assert resumed_steps()[0] == 2 and "has work for only 2 of the 3 ranks" in first.output
    allow(22)
    wait_until(ranks=3, step=22)

    nodes.kill("node3")
    allow(26)
    wait_until(ranks=2, step=26)
    assert resumed_steps()[-1] == 20

    # Rank 0 dies with half a checkpoint written.
    (tmp_path / "kill-28").touch()
    allow(34)
    wait_for(lambda: not (tmp_path / "kill-28").exists(), "the kill")
    assert (run_dir / "checkpoints" / ".last.ckpt.partial").stat().st_size
    wait_until(ranks=2, step=34)
    assert resumed_steps()[-1] == 24

    # Rank 0's node goes silent while it holds the folder's lock.
    nodes.unplug("node1")
    allow(38)
    wait_until(ranks=1, step=38)
    assert resumed_steps()[-1] == 32 and "no answer from the node 10.0.0.1" in host.output
    nodes.kill("node1")

    # The host's torchrun is killed, and takes its rank along. The same command continues the run.
    os.kill(host.pid, signal.SIGKILL)
    wait_for(lambda: not nodes.processes(HOST), "the rank to follow torchrun")
    allow(42)
    run = start(HOST).finish()
    assert resumed_steps()[-1] == 36

    assert hash_of(run) == hash_of(unbroken) and run.metrics == unbroken.metrics
    assert logged_rows(run) == logged_rows(unbroken)
    assert not [*run_dir.rglob("*.partial"), *run_dir.glob(".probe*"), *nodes.processes(HOST)]


@pytest.mark.root
@pytest.mark.namespaces
def test_bad_input_is_not_tried_again(nodes):
    run = nodes.start(HOST, SCRIPT, HOST, "test", *TORCHRUN, "--nnodes=1", "task=mixed", "optim.lr=-1").finish(ok=False)
    assert run.output.count("Error: optim.lr") == 1, run.output


@pytest.mark.root
@pytest.mark.namespaces
def test_a_folder_that_each_node_has_on_its_own_disk_is_refused(lockstep, tmp_path):
    """Rank 1 has the files of the run that it began, and the new rank 0 would start again."""
    options = (lockstep.tasks("pair"), "trainer.num_nodes=2")
    begun = lockstep.train(lockstep.tasks("pair"), PROBE, ok=False, PROBE="SIGTERM 2 0")
    with reserved_port() as port:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "run_dir": begun.dir}
        argv = ["train", *lockstep.defaults, *options, f"run_dir={begun.dir}"]
        new = lockstep.call(train_on_an_empty_disk, argv, begun.dir, NODE_RANK=0, **meeting)
        lockstep.train(*options, ok=False, NODE_RANK=1, **meeting)
    assert "ranks 0 and 1 see different folders" in new.finish(ok=False).output


def train_on_an_empty_disk(argv, folder):
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], check=True)
    main(argv)


def test_a_restart_on_fixed_nodes_does_not_find_the_last_attempts_addresses(monkeypatch):
    torchruns = dist.TCPStore("127.0.0.1", 0, is_master=True)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(torchruns.port), "RANK": "0", "WORLD_SIZE": "1"}
    for name, value in (meeting | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).items():
        monkeypatch.setenv(name, value)

    def store_of(attempt):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(attempt))
        return meet(Layout(cuda=False, devices=1), timeout_s=60)

    store_of(0).set(PORT_KEY, "1")
    assert store_of(0).check([PORT_KEY]) and not store_of(1).check([PORT_KEY])


def test_restarts_find_one_folder_and_unrelated_jobs_do_not(monkeypatch):
    def folder(job, restarts="3", digest="a"):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job)
        monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", restarts)
        return default_run_dir(digest)

    assert folder("first") == folder("first") and folder("../first").parent == folder("first").parent
    assert folder("first") not in (folder("second"), folder("first", digest="b"))
    assert folder("first", restarts="0") != folder("first", restarts="0")
    with pytest.raises(InputError, match="--rdzv-id, or set run_dir"):
        folder("none")


@pytest.mark.parametrize(
    ("environment", "remedy"),
    [
        ({"TORCHELASTIC_MAX_RESTARTS": "3"}, f"{OWN_STORE}=1"),
        ({"GROUP_WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "6"}, "the same --nproc-per-node"),
    ],
)
def test_a_launch_that_would_hang_is_refused(lockstep, monkeypatch, environment, remedy):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=remedy):
        layout_of(lockstep.settings())
