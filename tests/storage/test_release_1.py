"""What release 1 saved and documented keeps working. Its source comes from git."""

import importlib
import json
import os
import re
import subprocess
import sys

import pytest

import lockstep as package
from lockstep.storage.checkpoints import LAST, load_checkpoint
from tests.project.test_notebooks import run_notebook
from tests.support.commands import EXACT, ROOT, Run, gap
from tests.support.plugins import PROBE

RELEASE = "74284fe"
pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def test_its_runs_continue_to_the_same_weights_and_its_models_open(lockstep, release, tmp_path):
    options = (*EXACT, "checkpoint.select=best", "trainer.max_steps=30", "trainer.val_check_interval=8", PROBE)
    options += ("early_stopping.patience=3", "early_stopping.min_delta=9", "checkpoint.every_n_steps=8")
    options += ("checkpoint.keep=3",)

    def old(folder, probe):
        command = [sys.executable, "-m", "src.train", *lockstep.defaults, *options, f"run_dir={folder}"]
        environment = os.environ | lockstep.environment | {"PYTHONPATH": f"{release}/src:{release}", "PROBE": probe}
        return subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True).returncode

    whole = Run(None, None, None, tmp_path / "whole")
    assert (old(whole.dir, "none -1 0"), old(tmp_path / "cut", "term-in-validation 16 0")) == (0, 143)
    assert json.loads((whole.dir / "provenance.json").read_text())["versions"]["lockstep"] == "0.1.0"
    resumed = lockstep.train(*options, run_dir=tmp_path / "cut")
    assert "Resuming after step 16" in resumed.output and "Warning" not in resumed.output
    assert gap(resumed.weights, whole.weights) < 1e-9
    assert resumed.audit["steps"] == whole.audit["steps"] and resumed.audit["validations"] == 4
    elsewhere = lockstep.train(*options, f"ckpt_path={whole.dir}/checkpoints/step-000000024.ckpt")
    for run in (resumed, elsewhere):  # the last weights, too
        last = [load_checkpoint(r.dir / LAST)["state_dict"] for r in (run, whole)]
        assert gap({name: last[0][f"network.{name}"] for name in last[1]}, last[1]) < 1e-9

    assert "has finished" in lockstep.train(*options, run_dir=whole.dir).output
    refused = lockstep.train(*options, "optim.schedule=cosine", run_dir=whole.dir, ok=False)
    assert "optim.schedule ('linear' against 'cosine')" in refused.output
    lockstep.run("evaluate", f"output={tmp_path / 'scores.json'}", "trainer.precision=64", run_dir=whole.dir)
    for name, scores in json.loads((tmp_path / "scores.json").read_text())["val"].items():
        assert scores == pytest.approx(whole.metrics["val"][name], abs=1e-6)
    assert package.load(whole.dir).predict("colour", ["red"])[0]["prediction"]


def test_a_run_begun_under_its_default_dropout_continues_with_that(lockstep, release, tmp_path):
    words = [word for word in lockstep.defaults if "dropout" not in word] + [lockstep.tasks("colour"), PROBE]
    command = [sys.executable, "-m", "src.train", *words, f"run_dir={tmp_path}"]
    environment = os.environ | lockstep.environment | {"PYTHONPATH": f"{release}/src:{release}", "PROBE": "SIGTERM 3 0"}
    assert subprocess.run(command, cwd=release, env=environment, capture_output=True).returncode == 143
    resumed = lockstep.run("train", *words, run_dir=tmp_path)
    assert "Resuming after step" in resumed.output and "dropout: null" in (tmp_path / "config.yaml").read_text()
    assert "has finished" in lockstep.run("train", *words, run_dir=tmp_path).output


def test_every_name_that_it_imported_anywhere_outside_its_source_still_imports(release):
    files = [
        file for folder in ("tests", "docs", "notebooks", "benchmarks") for file in (release / folder).rglob("*.*")
    ]
    text = "\n".join(file.read_text() for file in files)
    imports = set(re.findall(r"from (lockstep[\w.]*) import ([\w, ]+)", text))
    assert len(imports) > 40
    for module, names in imports:
        exec(f"from {module} import {names}", {})
    assert importlib.import_module("lockstep.data.readers.delimited") is package.readers.delimited


def test_its_documented_kind_and_policy_train(lockstep, release, tmp_path):
    kind, policy = re.findall(r"```python\n(.*?)```", (release / "docs" / "forking.md").read_text(), re.DOTALL)
    (tmp_path / "my_kinds.py").write_text(kind)
    (tmp_path / "my_policies.py").write_text(policy)
    options = (lockstep.tasks("amount", "pair"), "tasks.amount.kind=my_kinds.Median", "mixing=my_policies.warm_start")
    scores = lockstep.train(*options, cwd=tmp_path).metrics["val"]["amount"]
    assert scores["mae"] == pytest.approx(scores["loss"])


@pytest.mark.parametrize("name", ["quick_start", "mixer_alone", "multi_gpu_mistakes"])
def test_its_notebooks_run_unchanged(release, tmp_path, name):
    old, new = (folder / "notebooks" / f"{name}.ipynb" for folder in (release, ROOT))
    if code_of(old) != code_of(new):  # `test_notebooks.py` runs today's
        run_notebook(old, tmp_path)


def code_of(notebook):
    return [
        "".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"
    ]
