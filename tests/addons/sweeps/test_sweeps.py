"""Sweeps with Hydra's sweepers and launchers. Those on a cluster are in test_slurm.py."""

import os
import signal

import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from lockstep.addons.sweeps import callback
from lockstep.commands import cli, train
from lockstep.config.arguments import parse
from lockstep.config.composing import composed
from lockstep.errors import InputError
from lockstep.storage.checkpoints import LAST, load_checkpoint
from lockstep.storage.run_folder import Run
from tests.support.commands import wait_for
from tests.support.plugins import PROBE

pytestmark = [pytest.mark.optuna, pytest.mark.submitit]

REFUSED = {
    "-m seed=0,1 data.batch_size=4,0": "data.batch_size is 0",
    "hydra/launcher=submitit_local": "take effect only in a sweep",
    "cluster=slurm hydra.launcher.partiton=a": "Could not override 'hydra.launcher.partiton'",
    "cluster=slurm trainer.devices=2": "hydra.launcher.tasks_per_node=2",
    "cluster=local hydra.launcher.nodes=2": "has one node",
    "-m hydra/sweeper=optuna": "nothing to search",
    "hparams_search=optuna hydra.sweeper.direction=minimize": "always maximised",
    "hparams_search=optuna hydra.sweeper.storage=sqlite:///a.db": "storage is not available",
    "hparams_search=optuna data.batch_sise=choice(1,2)": "data.batch_sise is not a setting",
    "hparams_search=optuna tasks.intent.val=null": "no task has a `val`",
}


def train_nothing(argv):
    """The command, but a job only leaves its settings. Its score is best at lr=3e-4, and with seed 13 it fails."""

    def launch(_, settings):
        (settings.run_dir / "config.yaml").write_text(settings.model_dump_json())
        return int(settings.seed == 13)

    def score(run):
        rate = settings_in(run.dir)["optim"]["lr"]
        return 0.0 if rate == "auto" else -abs(float(rate) - 3e-4)

    train.launch_apart, Run.score = launch, property(score)
    callback._scores = lambda folder: {"val/score": Run(folder).score}
    cli.main(argv)


def settings_in(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.fixture
def sweep(lockstep, tmp_path):
    """Runs a sweep with no training. Returns its output, and its jobs' settings by folder."""

    def run(line, ok=True):
        output = lockstep.call(train_nothing, ["train", "task=intent", *line.split()], cwd=tmp_path).finish(ok).output
        folders = sorted(file.parent for file in tmp_path.rglob("config.yaml"))
        return output, {str(folder.relative_to(tmp_path)): settings_in(folder) for folder in folders}

    return run


@pytest.mark.parametrize("line", REFUSED)
def test_what_cannot_work_is_refused_before_any_job(sweep, tmp_path, line):
    output, _ = sweep(line, ok=False)
    assert output.startswith("Error: ") and REFUSED[line] in output and len(output.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def results_table(output):
    """The cells of each line of the table that ends a sweep."""
    _, header, _, *rows = output.partition("Results of the sweep in ")[2].strip().splitlines()
    return [line.replace(" (", "(").split() for line in (header, *rows)]


@pytest.mark.parametrize(("word", "extra"), [("cluster=local", "submitit"), ("hparams_search=optuna", "optuna")])
def test_a_missing_plugin_says_what_to_install(monkeypatch, word, extra):
    Plugins.instance()
    for group in ("launcher", "sweeper"):
        stored = ConfigStore.instance().repo["hydra"]
        monkeypatch.setitem(stored, group, {"basic.yaml": stored[group]["basic.yaml"]})
    with pytest.raises(InputError, match=f"Run: pip install hydra-{extra}-"), composed(parse([word], "train")):
        pass


def test_a_grid_ends_with_a_table_that_marks_the_best_job(sweep, tmp_path):
    (tmp_path / "own.yaml").write_text("tasks: {own: {kind: mlm, train: y}}")
    output, jobs = sweep("-m task=ner,own.yaml optim.lr=0.1003,0.0003 hydra.sweep.subdir=j${hydra.job.num} run_dir=s")
    assert [(name, *job["tasks"]) for name, job in jobs.items()] == [
        ("s/j0", "ner"), ("s/j1", "ner"), ("s/j2", "own"), ("s/j3", "own")
    ]  # fmt: skip
    header, *rows = results_table(output)
    assert header == ["job", "task", "optim.lr", "val/score", "folder"]
    assert [row[0] for row in rows] == ["0", "1(best)", "2", "3"] and rows[0] == ["0", "ner", "0.1003", "-0.1000", "j0"]


def test_a_file_may_describe_the_sweep_and_the_command_line_wins(sweep, tmp_path):
    params = {"seed": "1,2", "tasks.intent.loss_weight": "1,2", "tasks.intent.max_length": "8"}
    hydra = {"mode": "MULTIRUN", "sweep": {"dir": "mine", "subdir": "s${seed}"}, "sweeper": {"params": params}}
    (tmp_path / "mine.yaml").write_text(yaml.dump({"defaults": ["train", "_self_"], "hydra": hydra}))
    _, jobs = sweep("--config-dir . --config-name mine tasks.intent.loss_weight=3")
    found = {
        name: (job["tasks"]["intent"]["loss_weight"], job["tasks"]["intent"]["max_length"])
        for name, job in jobs.items()
    }
    assert found == {"mine/s1": (3, 8), "mine/s2": (3, 8)}


def test_a_search_may_allow_failed_jobs(sweep):
    search = "-m hydra/sweeper=optuna hydra/sweeper/sampler=random seed=12,13 hydra.sweeper.n_trials=4"
    output, jobs = sweep(f"{search} hydra.sweeper.max_failure_rate=1")
    assert len(jobs) == 4 and {row[1] for row in results_table(output) if "failed" in row[0]} == {"13"}


def test_the_shipped_search_asks_for_the_same_trials_again(sweep):
    line = "hparams_search=optuna hydra.sweeper.sampler.n_startup_trials=2 hydra.sweeper.n_trials="
    (_, first), (_, again) = sweep(f"{line}3"), sweep(f"{line}4")
    assert [*first.items()] == [*again.items()][:3] and len({job["optim"]["lr"] for job in again.values()}) == 4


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
        "trainer.max_steps=100",
        PROBE,
    )
    run = lockstep.start_training(*options, run_dir=tmp_path, PROBE="mark -1 0", SLURM_CPUS_PER_TASK=1)
    wait_for(lambda: (tmp_path / "0/began-0").exists() or run.poll() is not None, "training")
    os.kill(run.pid, signal.SIGTERM)
    assert run.finish(ok=False).code == 143
    run.assert_nothing_is_left()
    saved = load_checkpoint(tmp_path / "0" / LAST)["global_step"]
    lockstep.train(*options, run_dir=tmp_path)
    assert 0 < saved < 100 and f"Resuming after step {saved}." in (tmp_path / "0/train.log").read_text()
    assert len(yaml.safe_load((tmp_path / "0/audit.json").read_text())["ranks"]) == 2
