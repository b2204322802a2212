"""Hydra's sweepers, launchers and own keys. Sweeps on a cluster are in test_slurm.py."""

import os
import re
import signal

import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from lockstep.addons.sweeps import job as sweep_job
from lockstep.addons.sweeps import sweeper as sweep
from lockstep.commands import train
from lockstep.config.arguments import parse
from lockstep.config.composing import compose
from lockstep.errors import Exit, InputError
from lockstep.storage.checkpoints import LAST, load_checkpoint
from lockstep.storage.run_folder import Run
from tests.config.test_settings import settings
from tests.support.commands import ROOT, wait_for
from tests.support.plugins import PROBE

pytestmark = [pytest.mark.optuna, pytest.mark.submitit]

REFUSED = {
    "-m seed=0,1 data.batch_size=4,0": "data.batch_size is 0",
    "-m optim.lr=interval(0,1)": "listed values or range",
    "-m model=glob(*)": "List the options",
    "-m seed=0,1 hydra.sweep.subdir=same": "two jobs would share",
    "hydra/launcher=submitit_local": "hydra/launcher takes effect only in a sweep",
    "hydra.job.env_set.A=1": "hydra.job.env_set.A takes effect only in a sweep",
    "hydra.job.chdir=true": "hydra.job.chdir is not available",
    "hydra.job.num=3": "hydra.job.num is not available",
    "hydra.verbos=true": "Did you mean 'verbose'",
    "-m hydra/launcher=submitit_slrum": "Did you mean 'submitit_slurm'",
    "-m hydra.launcher.partition=a": "Choose its launcher first",
    "cluster=slurm hydra.launcher.partiton=a": "Did you mean 'partition'",
    "cluster=slurm trainer.devices=2": "hydra.launcher.tasks_per_node=2",
    "cluster=local hydra.launcher.nodes=2": "has one node",
    "-m hydra/sweeper=optuna": "nothing to search",
    "hparams_search=optuna hydra.sweeper.direction=minimize": "always maximised",
    "hparams_search=optuna hydra.sweeper.storage=sqlite:///a.db": "storage is not available",
    "hparams_search=optuna hydra.sweeper.params.data.batch_sise=choice(1,2)": "data.batch_sise is not a setting",
    "hparams_search=optuna task=intent tasks.intent.val=null": "no task has a `val`",
}


def rate_of(job):
    return 1e-4 if job.optim.lr == "auto" else job.optim.lr


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """Runs `train` in this process with no training, and returns the jobs' settings. A job with seed 13 fails."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweep, "_scores", lambda folder: {"val/score": -abs(rate_of(started[-1]) - 3e-4)})
    monkeypatch.setattr(sweep_job, "launch_apart", lambda _, job: started.append(job) or int(job.seed == 13))
    started = []

    def run(line, *more):
        started.clear()
        assert train.run(parse([*line.split(), *map(str, more)], "train", "")) == 0
        return list(started)

    run.started = started
    return run


@pytest.mark.parametrize("line", REFUSED)
def test_what_cannot_work_is_refused_before_any_job(jobs, tmp_path, line):
    with pytest.raises(InputError, match=REFUSED[line]):
        jobs(line)
    assert not jobs.started and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("home", "private"),
    [
        ("config/hydra_internals.py", r"\b(hydra|omegaconf)(\.\w+)*(\.| import (.*\W)?)_(?!target_)|basecontainer"),
        ("tools/sweep/submitit_launcher.py", r"(import|from) submitit\b"),
    ],
)
def test_a_librarys_private_names_are_in_one_file(home, private):
    package = ROOT / "src" / "lockstep"
    assert [file for file in package.rglob("*.py") if re.search(private, file.read_text())] == [package / home]


def results_table(output):
    """The cells of each line of the table that ends a sweep."""
    _, header, _, *rows = output.partition("Results of the sweep in ")[2].strip().splitlines()
    return [line.replace(" (", "(").split() for line in (header, *rows)]


def test_cfg_hydra_prints_the_plugins_keys(jobs, capsys):
    assert not jobs("cluster=slurm hparams_search=optuna hydra.launcher.partition=a,b --cfg hydra")
    shown = yaml.safe_load(capsys.readouterr().out)["hydra"]
    assert (shown["launcher"]["partition"], shown["sweeper"]["n_trials"]) == ("a,b", 20)


def test_only_train_submits_jobs():
    with pytest.raises(InputError, match="cluster: only the command `train`"):
        compose(parse(["cluster=slurm"], "compare", ""))


def test_harmless_keys_are_accepted():
    harmless = ("hydra.job.chdir=false", "hydra.output_subdir=null", "hydra.job.name=a", "hydra.verbose=false")
    assert settings(*harmless, "hydra.mode=RUN", "hydra/job_logging=none") == settings()


@pytest.mark.parametrize(
    ("word", "extra"),
    [("hydra/launcher=submitit_slurm", "submitit"), ("cluster=local", "submitit"), ("hparams_search=optuna", "optuna")],
)
def test_a_missing_plugin_names_its_extra(monkeypatch, word, extra):
    Plugins.instance()
    for group in ("launcher", "sweeper"):
        stored = ConfigStore.instance().repo["hydra"]
        monkeypatch.setitem(stored, group, {"basic.yaml": stored[group]["basic.yaml"]})
    with pytest.raises(InputError, match=f"the extra `{extra}`. Run: pip install hydra-{extra}-"):
        settings("-m", word)


def test_a_grid_keeps_its_order_and_its_folder(jobs, tmp_path):
    words = ["task=ner,intent", "seed=range(2)", "+data.root=a", "~optim.fused", "optim.fused=false"]
    found = jobs("-m", *words)
    assert [(*job.tasks, job.seed) for job in found] == [("ner", 0), ("ner", 1), ("intent", 0), ("intent", 1)]
    folder = tmp_path / "outputs/sweep-19b07ec2"  # as release 1 names it
    assert [job.run_dir for job in found] == [folder / number for number in "0123"]


def test_a_sweep_ends_with_a_table_that_marks_the_best_job(jobs, caplog):
    with caplog.at_level("INFO"):
        jobs(
            "-m task=intent optim.lr=0.1003,0.0003,0.2003 mixing=uniform,annealed hydra.sweep.subdir=j${hydra.job.num}"
        )
    header, *rows = results_table(caplog.text)
    assert header == ["job", "optim.lr", "mixing", "val/score", "folder"]
    assert [row[0] for row in rows] == ["0", "1", "2(best)", "3", "4", "5"]
    assert rows[5] == ["5", "0.2003", "annealed", "-0.2000", "j5"]


def test_a_file_may_describe_the_sweep_and_the_command_line_wins(jobs, tmp_path):
    hydra = {
        "mode": "MULTIRUN",
        "sweep": {"dir": "mine", "subdir": "s${seed}"},
        "sweeper": {"params": {"seed": "1,2", "optim.lr": "1,2"}},
    }
    (tmp_path / "mine.yaml").write_text(yaml.dump({"defaults": ["train", "_self_"], "hydra": hydra}))
    found = jobs("--config-dir . --config-name mine optim.lr=3")
    assert [(job.run_dir, job.optim.lr) for job in found] == [(tmp_path / "mine/s1", 3), (tmp_path / "mine/s2", 3)]


def test_a_failed_job_ends_the_sweep_unless_the_search_allows_it(jobs, caplog):
    with pytest.raises(Exit):
        jobs("-m seed=12,13,14")
    assert [job.seed for job in jobs.started] == [12, 13]
    search = "-m hydra/sweeper=optuna hydra/sweeper/sampler=grid seed=12,13,14 hydra.sweeper.max_failure_rate=1"
    with caplog.at_level("INFO"):
        assert sorted(job.seed for job in jobs(search)) == [12, 13, 14]
    assert [row[1] for row in results_table(caplog.text) if "failed" in row[0]] == ["13"]


def test_the_shipped_search_asks_for_the_same_trials_again(jobs):
    line = "hparams_search=optuna task=intent"
    first = jobs(line, "hydra.sweeper.sampler.n_startup_trials=2", "hydra.sweeper.n_trials=3")
    again = jobs(line, "hydra.sweeper.sampler.n_startup_trials=2", "hydra.sweeper.n_trials=4")
    assert first == again[:3] and len({job.optim.lr for job in again}) == 4


def test_optuna_finds_the_better_of_two_rates(lockstep, tmp_path):
    options = (*lockstep.defaults, lockstep.tasks("colour"), "trainer.max_steps=60", "optim.head_lr_factor=3")
    search = ("-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "optim.lr=1e-9,1e-2")
    output = lockstep.run("train", *options, *search, run_dir=tmp_path).output
    scores = {
        yaml.safe_load((tmp_path / n / "config.yaml").read_text())["optim"]["lr"]: Run(tmp_path / n).score for n in "01"
    }
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert (best["best_params"], best["best_value"]) == ({"optim.lr": 1e-2}, scores[1e-2])
    assert scores[1e-2] > scores[1e-9] + 0.2
    header, *rows = results_table(output)
    assert header == ["job", "optim.lr", "val/score", "colour/accuracy", "folder"]
    ((_, rate, score, accuracy, folder),) = [row for row in rows if "best" in row[0]]
    assert (rate, score) == ("0.01", f"{scores[1e-2]:.4f}")
    assert accuracy == f"{Run(tmp_path / folder).metrics['val']['colour']['accuracy']:.4f}"


def test_a_local_submitit_job_of_two_tasks_saves_at_a_signal_and_continues(lockstep, tmp_path):
    options = (
        lockstep.tasks("pair"),
        "cluster=local",
        "hydra.launcher.tasks_per_node=2",
        "trainer.max_steps=300",
        PROBE,
    )
    run = lockstep.start_training(*options, run_dir=tmp_path, PROBE="mark -1 0", SLURM_CPUS_PER_TASK=1)
    wait_for(lambda: (tmp_path / "0/began-0").exists() or run.poll() is not None, "training")
    os.kill(run.pid, signal.SIGTERM)
    assert run.finish(ok=False).code == 143
    run.assert_nothing_is_left()
    saved = load_checkpoint(tmp_path / "0" / LAST)["global_step"]
    lockstep.train(*options, run_dir=tmp_path)
    assert 0 < saved < 300 and f"Resuming after step {saved}." in (tmp_path / "0/train.log").read_text()
    assert len(yaml.safe_load((tmp_path / "0/audit.json").read_text())["ranks"]) == 2
