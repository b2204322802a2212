"""The shipped sbatch files, unedited, and sweeps through submitit, on a real cluster."""

import os
import shutil
import sys

import pytest

from lockstep.storage.checkpoints import LAST, load_checkpoint
from tests.support.cluster import running_cluster
from tests.support.commands import ROOT, STARTUP, Run, gap, wait_for
from tests.support.plugins import PROBE

pytestmark = [pytest.mark.slurm, pytest.mark.root]

ONE_EACH = "--ntasks-per-node=1"  # every rank has to import torch
STEPS, REQUEUED_TWICE = 120, "mark-and-linger -1 0"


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


@pytest.fixture
def slow_scontrol(tmp_path):
    """A `PATH` whose `scontrol requeue` is still running when SLURM's SIGTERM comes, as on a busy node."""
    (program := tmp_path / "bin/scontrol").parent.mkdir()
    program.write_text(
        f"#!{sys.executable} -IS\n"
        "import subprocess, sys, time\n"
        f"code = subprocess.call([{shutil.which('scontrol')!r}, *sys.argv[1:]])\n"
        "time.sleep(2 if 'requeue' in sys.argv else 0)\n"
        "sys.exit(code)\n"
    )
    program.chmod(0o755)
    return f"{program.parent}:{os.environ['PATH']}"


def runs_in(folder):
    return [Run(None, None, folder / "out", run_dir) for run_dir in sorted(folder.glob("outputs/*"))]


def test_two_nodes_requeued_twice_use_one_folder_and_end_on_the_bits_of_one_process(
    cluster, submit, lockstep, slow_scontrol, tmp_path
):
    options = ("exact=4", f"trainer.max_steps={STEPS}", "trainer.val_check_interval=40", PROBE)
    job = submit("multi_node", [ONE_EACH], *options, "data.num_workers=1", PROBE=REQUEUED_TWICE, PATH=slow_scontrol)
    saved = [0]
    for interrupt in (["scancel", "--signal=USR1", job], ["scontrol", "requeue", job]):
        wait_for(lambda: list(tmp_path.glob(f"outputs/*/began-{saved[-1]}")), "training")
        cluster(*interrupt)
        wait_for(lambda: (tmp_path / "out").read_text().count("saved step") == len(saved), "the save")
        (run,) = runs_in(tmp_path)
        saved.append(load_checkpoint(run.dir / LAST)["global_step"])
    assert cluster.wait(job) == ["COMPLETED"], run.output
    assert 0 < saved[1] < saved[2] < STEPS and len(runs_in(tmp_path)) == 1
    assert "SIGUSR1: saved" in run.output and "SIGTERM: saved" in run.output
    assert "could not be requeued" not in run.output
    assert "NodeList=node[1-2]" in cluster("scontrol", "show", "job", job)
    alone = lockstep.train(lockstep.tasks("colour", "places"), *options)
    assert (len(run.audit["ranks"]), gap(run.weights, alone.weights), run.metrics) == (2, 0, alone.metrics)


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


@pytest.fixture
def sweep(cluster, lockstep, tmp_path):
    """Starts a sweep with the shipped `cluster=slurm`, from a checkout that is not installed."""
    (tmp_path / "src").symlink_to(ROOT / "src")
    started = []

    def start(*overrides, **environment):
        words = [sys.executable, "-m", "src.train", *lockstep.defaults, lockstep.tasks("colour", "places")]
        environment |= lockstep.environment | {"PYTHONPATH": f"{ROOT}:{STARTUP}"}
        process = cluster.start(*words, "cluster=slurm", *overrides, cwd=tmp_path, log=tmp_path / "out", **environment)
        started.append(process)
        return Run(process.pid, process.poll, tmp_path / "out", tmp_path / "sweep")

    yield start
    for process in started:
        process.kill()


@pytest.mark.addon("sweeps")
def test_a_submitit_sweep_gives_each_job_its_ranks_and_one_folder(sweep, tmp_path):
    options = ("hydra.launcher.tasks_per_node=2", "hydra.launcher.array_parallelism=1", "run_dir=sweep")
    run = sweep("-m", "trainer.max_steps=2,3", *options, PROBE, PROBE="mark -1 0").finish()
    jobs = [Run(None, None, None, run.dir / name) for name in "01"]
    assert [(job.metrics["step"], len(job.audit["ranks"])) for job in jobs] == [(2, 2), (3, 2)]
    assert sorted(file.name for file in run.dir.iterdir()) == [".jobs", ".submitit", "0", "1", "multirun.yaml"]
    assert (run.dir / "0/began-0").read_text() == "4" and "(best)" in run.output


@pytest.mark.addon("sweeps")
def test_a_submitit_job_saves_at_a_time_out_and_a_requeue_and_ends_as_if_unbroken(
    cluster, sweep, lockstep, slow_scontrol
):
    options = (f"trainer.max_steps={STEPS}", "data.num_workers=1", PROBE)
    run = sweep(*options, "hydra.launcher.nodes=2", "run_dir=sweep", PROBE=REQUEUED_TWICE, PATH=slow_scontrol)
    job, saved = Run(None, None, None, run.dir / "0"), [0]

    def logs():
        return "".join(file.read_text() for file in run.dir.glob(".submitit/*/*_log.*"))

    for interrupt in (["scancel", "--signal=USR2"], ["scontrol", "requeue"]):
        wait_for(lambda: (job.dir / f"began-{saved[-1]}").exists() or run.poll() is not None, "training")
        cluster(*interrupt, cluster("squeue", "--noheader", "--format=%i"))
        wait_for(lambda: logs().count("saved step") == len(saved), "the save")
        saved.append(load_checkpoint(job.dir / LAST)["global_step"])
    run.finish()
    assert 0 < saved[1] < saved[2] < STEPS and "most recent call" not in logs()
    unbroken = lockstep.train(lockstep.tasks("colour", "places"), *options, "trainer.devices=2")
    assert gap(job.weights, unbroken.weights) == 0


@pytest.mark.addon("sweeps")
@pytest.mark.parametrize(
    ("options", "message"), [(["--signal=USR2"], "reached hydra.launcher.timeout_min"), ([], "was stopped by a signal")]
)
def test_a_submitit_job_that_is_not_requeued_saves_and_stops_the_sweep(cluster, sweep, options, message):
    limits = ("hydra.launcher.timeout_min=10", "hydra.launcher.max_num_timeout=0", "trainer.max_steps=5000")
    run = sweep(*limits, "run_dir=sweep", PROBE, PROBE="mark -1 0")
    wait_for(lambda: (run.dir / "0/began-0").exists() or run.poll() is not None, "training")
    cluster("scancel", *options, "--name=lockstep")
    assert run.finish(ok=False).code == 143 and f"Job 0 {message}" in run.output
    assert load_checkpoint(run.dir / "0" / LAST)["global_step"] > 0


@pytest.mark.addon("sweeps")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("tasks.colour.train=none.csv", "none.csv does not exist"),
        ("hydra.launcher.partition=none", "invalid partition"),
    ],
)
def test_a_failed_submitit_job_gives_a_short_message(sweep, fault, message):
    run = sweep(fault).finish(ok=False)
    lines = set(run.output.splitlines())  # sacct repeats that this cluster has no accounting
    assert message in run.output and "Traceback" not in run.output and len(lines) < 9, run.output
