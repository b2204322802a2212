"""Installed as users install it, and run from an empty folder."""

import json
import os
import subprocess
import sys
import tomllib
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.commands import ROOT

pytestmark = pytest.mark.download


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=environment | {"LOCKSTEP_CACHE": "cache"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def declared_libraries():
    """The distributions that `pip install .` brings, with no extra."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    waiting, found = [Requirement(line) for line in project["dependencies"]], {}
    while waiting:
        wanted = waiting.pop()
        for extra in {"", *wanted.extras}:
            if (wanted.name, extra) not in found:
                found[wanted.name, extra] = library = metadata.distribution(wanted.name)
                needs = map(Requirement, library.requires or [])
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return found.values()


def borrow_declared_libraries(site):
    for library in declared_libraries():
        for name in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(library.locate_file(name))


@pytest.mark.addon("predict")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_lockstep_trains_and_predicts(home, tmp_path, source):
    empty, programs = tmp_path / "empty", tmp_path / "env" / "bin"
    empty.mkdir()
    venv.create(tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=empty)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-deps", requirement, cwd=empty)
    borrow_declared_libraries(site)
    assert str(site) in run(programs / "python", "-c", "import lockstep; print(lockstep.__file__)", cwd=empty)

    options = (
        "task=mixed",
        "trainer.devices=2",
        "trainer.accelerator=cpu",
        f"model.encoder={home / 'bert'}",
        "debug=fast",
    )
    run(programs / "lockstep", "train", *options, "run_dir=run", cwd=empty)
    (empty / "new.txt").write_text("wake me at six\nwhere is my parcel\n")
    lines = run(programs / "lockstep", "predict", "run_dir=run", "name=intent", "input=new.txt", cwd=empty).splitlines()
    assert [json.loads(line)["line"] for line in lines] == [1, 2]
