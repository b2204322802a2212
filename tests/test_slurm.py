"""The shipped sbatch files, unedited, on a real cluster."""

import subprocess
import sys

import pytest

from lockstep.checkpoints import LAST, load_checkpoint
from tests.support.cluster import running_cluster
from tests.support.commands import ROOT, Run, gap, wait_for
from tests.support.plugins import PROBE

pytestmark = pytest.mark.full

ONE_EACH = "--ntasks-per-node=1"  # every rank has to import torch


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture
def submit(cluster, lockstep, tmp_path):
    for name in ("src", "slurm"):
        (tmp_path / name).symlink_to(ROOT / name)

    def sbatch(file, options, *overrides, **environment):
        words = [*options, f"--output={tmp_path}/out", f"slurm/{file}.sbatch", *lockstep.defaults]
        words += [lockstep.tasks("colour", "places"), *overrides]
        environment |= lockstep.environment | {"PYTHON": sys.executable}
        return cluster("sbatch", "--parsable", *words, cwd=tmp_path, **environment)

    return sbatch


def runs_in(folder):
    return [Run(None, None, folder / "out", run_dir) for run_dir in sorted(folder.glob("outputs/*"))]


def test_two_nodes_requeued_twice_use_one_folder_and_end_as_if_unbroken(cluster, submit, lockstep, tmp_path):
    options = ("trainer.max_steps=600", "data.num_workers=1", PROBE)
    job = submit("multi_node", [ONE_EACH], *options, PROBE="mark -1 0")
    saved = [0]
    for interrupt in (["scancel", "--signal=USR1", job], ["scontrol", "requeue", job]):
        wait_for(lambda: list(tmp_path.glob(f"outputs/*/began-{saved[-1]}")), "training")
        cluster(*interrupt)
        wait_for(lambda: (tmp_path / "out").read_text().count("saved step") == len(saved), "the save")
        (run,) = runs_in(tmp_path)
        saved.append(load_checkpoint(run.dir / LAST)["global_step"])
    assert cluster.wait(job) == ["COMPLETED"], run.output
    assert 0 < saved[1] < saved[2] < 600 and len(runs_in(tmp_path)) == 1
    assert "SIGUSR1: saved" in run.output and "SIGTERM: saved" in run.output
    assert "NodeList=node[1-2]" in cluster("scontrol", "show", "job", job)
    unbroken = lockstep.train(lockstep.tasks("colour", "places"), *options, "trainer.devices=2")
    assert gap(run.weights, unbroken.weights) == 0


@pytest.mark.parametrize(("file", "options"), [("single_node", ["--ntasks-per-node=2"]), ("deepspeed", [ONE_EACH])])
def test_the_number_of_ranks_follows_the_allocation(cluster, submit, tmp_path, file, options):
    job = submit(file, options, "trainer.max_steps=3", PROBE, PROBE="mark -1 0")
    assert cluster.wait(job) == ["COMPLETED"], (tmp_path / "out").read_text()
    (run,) = runs_in(tmp_path)
    assert len(run.audit["ranks"]) == 2
    assert ("name: deepspeed" in (run.dir / "config.yaml").read_text()) == (file == "deepspeed")
    assert (run.dir / "began-0").read_text() == "4"  # --cpus-per-task reached the ranks


def test_an_array_gives_each_seed_a_folder(cluster, submit, tmp_path):
    job = submit("array", ["--array=4-5"], "trainer.max_steps=2")
    assert cluster.wait(job) == ["COMPLETED"] * 2, (tmp_path / "out").read_text()
    for seed, run in enumerate(runs_in(tmp_path), 4):
        assert f"job-{job}_{seed}-" in run.dir.name and f"seed: {seed}\n" in (run.dir / "config.yaml").read_text()
    assert seed == 5


def test_a_device_count_that_contradicts_srun_is_refused(cluster, submit, tmp_path):
    assert cluster.wait(submit("single_node", [ONE_EACH], "trainer.devices=2")) == ["FAILED"]
    assert "trainer.devices is 2, but srun started 1 per node" in (tmp_path / "out").read_text()


def test_the_files_pass_shellcheck():
    files = [*(ROOT / "slurm").iterdir(), ROOT / ".ci" / "run"]
    result = subprocess.run(["shellcheck", *files], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
