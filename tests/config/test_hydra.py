"""`src/train.py` as a Hydra app: its flags, its own keys, and a plain sweep."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from lockstep.errors import InputError
from tests.config.test_settings import settings
from tests.support.commands import ROOT
from tests.support.plugins import PROBE

REFUSED = {
    "hydra.job.chdir=true": "can only be off",
    "hydra.verbos=true": "Could not override 'hydra.verbos'",
    "-m optim.lr=interval(0,1)": "does not support sweep type",
    "-m hydra/launcher=basci": "Did you mean 'basic'",
    "seed=${nothing}": "seed: Interpolation key 'nothing' not found",
    "--config-name trian": "Cannot find primary config 'trian'",
    "--info defaults task=mixd": "Did you mean 'mixed'",
}


def test_hydras_flags_work_between_overrides(lockstep):
    words = ("seed=3", "--cfg", "job", "--local_rank=0", "tasks.pair.prob=0.7", "--resolve", lockstep.tasks("pair"))
    shown = yaml.safe_load(lockstep.run("train", *words).output)
    assert (shown["seed"], list(shown["tasks"]), shown["tasks"]["pair"]["prob"]) == (3, ["pair"], 0.7)
    assert "model: tiny" in lockstep.run("train", "--info", "defaults-tree", "model=tiny").output
    assert "model: bert_base, minilm, tiny" in lockstep.run("train", "--help").output


def test_the_shell_gets_completions(lockstep):
    assert "hydra_bash_completion" in lockstep.run("train", "-sc", "install=bash").output
    assert lockstep.run("-sc", "query=bash", COMP_LINE="lockstep train seed=1 model=ti").output == "model=tiny\n"


def test_the_script_runs_by_its_path_and_imports_no_torch_before_hydra(tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "src/train.py", "--cfg", "job", "--package", "seed"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "0\n" and " hydra\n" in done.stderr and " torch\n" not in done.stderr


@pytest.mark.parametrize("line", REFUSED)
def test_hydras_errors_are_one_line_and_nothing_is_written(lockstep, tmp_path, line):
    output = lockstep.run("train", *line.split(), cwd=tmp_path, ok=False).output
    assert output.startswith("Error: ") and REFUSED[line] in output and len(output.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("word", ["hydra.mode=MULTIRUN", "-m"])
def test_only_train_runs_sweeps(word):
    with pytest.raises(InputError, match="only the command `train`"):
        settings(word)


def test_no_private_name_of_hydra_or_omegaconf_is_used():
    private = r"\b(hydra|omegaconf|OmegaConf)(\.\w+)*(\.| import (.*\W)?)_(?!target_)|basecontainer"
    assert [file for file in (ROOT / "src").rglob("*.py") if re.search(private, file.read_text())] == []


def test_an_interrupted_sweep_continues_with_one_folder_per_job(lockstep, tmp_path):
    sweep = ("train", *lockstep.defaults, lockstep.tasks("pair"), "-m", "trainer.max_steps=2,5,6", PROBE)
    sweep += ("trainer.devices=2",)
    assert lockstep.run(*sweep, cwd=tmp_path, ok=False, PROBE="SIGTERM 2 1").code == 143
    (folder,) = (tmp_path / "outputs").iterdir()
    assert sorted(job.name for job in folder.glob("[0-9]")) == ["0", "1"]
    output = lockstep.run(*sweep, cwd=tmp_path).output
    assert output.count("has finished") == output.count("Resuming after step 3") == 1
    assert [json.loads((folder / job / "metrics.json").read_text())["step"] for job in "012"] == [2, 5, 6]


def test_a_sweep_gives_each_job_spawned_ranks_and_goes_on_after_a_failure(lockstep, tmp_path):
    options = (lockstep.tasks("pair"), "data.max_length=3,40", "--multirun", "trainer.devices=2", "strategy=ddp_spawn")
    run = lockstep.run("train", *lockstep.defaults, *options, f"hydra.sweep.dir={tmp_path}", launcher=["-m"], ok=False)
    assert "leaves no room" in run.output and "Error: Job 0 failed" in run.output and "Traceback" not in run.output
    assert len(json.loads((tmp_path / "1/audit.json").read_text())["ranks"]) == 2
