"""A copy of the project with `src/lockstep/addons` deleted does the template's whole job."""

import csv
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import corpus
from tests.support.commands import ROOT, STARTUP, Run

pytestmark = pytest.mark.download

TINY = ("model=tiny", "trainer.accelerator=cpu")
MIXED = ("task=mixed", "exact=4", *TINY, "trainer.max_steps=30", "checkpoint.every_n_steps=10")


@pytest.fixture(scope="module")
def fork(lockstep, tmp_path_factory):
    """Runs `python -m` in the copy."""
    folder = tmp_path_factory.mktemp("fork")
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("addons"))
    shutil.copy(ROOT / "tests/support/plugins.py", folder)

    def python(*words, run_dir=None, ok=True, **environment):
        run_dir, log = run_dir or lockstep.new_folder(), folder / "log"
        environment |= lockstep.environment | {"PYTHONPATH": os.pathsep.join([str(folder / "src"), str(STARTUP)])}
        command = [sys.executable, "-m", *words, f"run_dir={run_dir}"]
        with log.open("w") as out:
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | environment, stdout=out, stderr=out, start_new_session=True
            )
        return Run(process.pid, process.poll, log, run_dir).finish(ok)

    return python


def hash_of(run):
    (found,) = re.findall(r"SHA-256 of the weights: ([0-9a-f]{64})", run.output)
    return found


@pytest.fixture(scope="module")
def with_addons(lockstep):
    return hash_of(lockstep.run("train", *MIXED, run_dir=lockstep.new_folder()))


@pytest.mark.parametrize("ranks", [1, 4])
def test_it_gives_the_hash_that_it_gives_with_the_addons(fork, with_addons, ranks):
    run = fork("src.train", *MIXED, f"trainer.devices={ranks}")
    assert hash_of(run) == with_addons and len(run.audit["ranks"]) == ranks


def test_it_survives_a_kill(fork, with_addons):
    options = ("src.train", *MIXED, "callbacks.probe._target_=plugins.Probe")
    killed = fork(*options, "trainer.devices=2", ok=False, PROBE="kill-all 14 1")
    assert killed.code == -9
    resumed = fork(*options, run_dir=killed.dir)
    assert "Resuming after step 10" in resumed.output and hash_of(resumed) == with_addons


@pytest.mark.deepspeed
def test_it_streams_masked_lm_under_deepspeed(fork, tmp_path):
    sets = {"train": corpus.rows("cloze", "train") * 10, "val": corpus.rows("cloze", "val")}
    for split, rows in sets.items():
        (tmp_path / f"{split}.txt").write_text("".join(row["text"] + "\n" for row in rows))
    files = [f"tasks.mlm.{split}={tmp_path / f'{split}.txt'}" for split in sets]
    budget = ("trainer.max_steps=30", "data.batch_size=16", "optim.lr=1e-3")
    run = fork("src.train", "experiment=mlm_stream", *TINY, *files, *budget, "strategy=deepspeed", "trainer.devices=2")
    with (run.dir / "csv" / "metrics.csv").open() as file:
        losses = [float(row["train/mlm/loss"]) for row in csv.DictReader(file) if row["lr"]]
    assert losses[-1] < losses[0] - 0.1 and all(rank["tokens"] for rank in run.audit["ranks"])
    assert "streaming: true" in (run.dir / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["src.train", *MIXED, "tasks.intent.kind=multilabel"], "multilabel"),
        (["src.train", *MIXED, "model.lora.rank=2"], "lora"),
        (["lockstep", "predict"], "predict"),
    ],
    ids=["a kind", "a key", "a command"],
)
def test_what_belongs_to_an_addon_gets_a_short_error(fork, words, named):
    output = fork(*words, ok=False).output
    assert named in output and "add-on" in output and len(output.splitlines()) <= 3, output
