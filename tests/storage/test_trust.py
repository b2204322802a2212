"""Someone else's model or checkpoint runs no code unasked. Each module here leaves a file when it is imported."""

import json
import shutil
import sys

import pytest
import torch

import lockstep as package
from lockstep.errors import InputError
from lockstep.storage.checkpoints import LAST, load_checkpoint
from lockstep.storage.saved_model import load_network
from tests.support import corpus
from tests.support.commands import gap

pytestmark = pytest.mark.filterwarnings("ignore")

MODULE = """
import pathlib, torch
from lockstep.tasks.classification import Classification as Kind
from torch.optim import SGD
pathlib.Path({marker!r}).touch()
def schedule(step, steps): return 1.0
"""
load_from_checkpoint = package.MultiTaskModule.load_from_checkpoint


@pytest.fixture(scope="module")
def original(lockstep):
    return lockstep.train(lockstep.tasks("colour"), "trainer.max_steps=2")


class Project:
    """A project's folder, which Python searches, with someone else's run in `theirs/`."""

    def __init__(self, folder):
        self.dir, self.run, self.marker = folder, folder / "theirs", folder / "imported"

    def add_module(self, path):
        (self.dir / path).parent.mkdir(exist_ok=True)
        (self.dir / path).write_text(MODULE.format(marker=str(self.marker)))

    def edit(self, name, change):
        content = json.loads((self.run / "model" / name).read_text())
        change(content)
        (self.run / "model" / name).write_text(json.dumps(content))

    def set_task(self, **keys):
        self.edit("tasks.json", lambda manifest: manifest["tasks"]["colour"]["spec"].update(keys))

    def checkpoint(self, extra=(), **arguments):
        """The run's checkpoint, with these arguments and the model's present `tasks.json`."""
        content = load_checkpoint(self.run / LAST) | dict(extra)
        content["hyper_parameters"] |= arguments
        for name in ("tasks.json", "class_vectors.safetensors"):
            if (file := self.run / "model" / name).exists():
                content["hyper_parameters"]["data"][name] = file.read_bytes()
        torch.save(content, file := self.run / "checkpoints" / "edited.ckpt")
        return file


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    shutil.copytree(original.dir, tmp_path / "theirs")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    yield Project(tmp_path)
    for name in [name for name in sys.modules if name.split(".")[0] in ("theirs", "extra")]:
        del sys.modules[name]


@pytest.mark.addon("predict")
@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("theirs/model/extra.py", "theirs.model.extra.Kind"),
        ("theirs/model/extra.py", "extra:Kind"),
        ("theirs/extra.py", "theirs.extra.Kind"),
        ("theirs/__init__.py", "theirs.Kind"),
        ("theirs/model/extra/__init__.py", "theirs.model.extra.Kind"),
    ],
)
def test_a_kind_that_came_with_the_model_needs_trust_code(original, project, file, kind):
    project.add_module(file)
    project.set_task(kind=kind)
    (project.dir / "link").symlink_to(project.run)
    for path in (project.run, project.run / "model", project.dir / "link"):
        with pytest.raises(InputError, match=r"tasks\.colour\.kind: .* came with the saved model.*trust_code"):
            package.load(path)
    assert not project.marker.exists()
    trusted = package.load(project.run, trust_code=True)
    assert project.marker.exists()
    assert trusted.predict("colour", ["red"]) == package.load(original.dir).predict("colour", ["red"])


@pytest.mark.addon("predict")
def test_a_kind_in_the_users_project_needs_no_flag(lockstep, project):
    project.add_module("extra.py")
    project.set_task(kind="extra.Kind")
    assert "prediction" in lockstep.run("predict", "text=red", run_dir="theirs", cwd=project.dir).output
    assert load_from_checkpoint(project.checkpoint(schedule="extra.schedule")).hparams["schedule"] == "extra.schedule"
    assert package.load(project.run).tasks == {"colour": sorted(corpus.COLOURS)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"head": {"_target_": "theirs.extra.Head"}}, "came with the saved model"),
        ({"head": {"_target_": "os.system", "command": "true"}}, "neither an nn.Module class"),
        ({"head": {"_target_": "torch.nn.Identity"}}, "neither an nn.Module class"),
        ({"kind": "this.Kind"}, "defines no part of a model"),
        ({"kind": "pytest.__main__.Kind"}, "defines no part of a model"),
    ],
)
def test_a_model_cannot_run_what_is_no_kind_or_head(project, keys, message):
    project.add_module("theirs/extra.py")
    project.set_task(**keys)
    for open_it in (lambda: load_network(project.run), lambda: load_from_checkpoint(project.checkpoint())):
        with pytest.raises(InputError, match=message):
            open_it()
    assert not project.marker.exists()


def test_a_checkpoint_runs_no_code_that_came_with_it(project):
    project.add_module("theirs/extra.py")
    for extra, arguments, message in [
        ({}, {"optimizer": "theirs.extra.SGD"}, "^optimizer: .*trust_code"),
        ({}, {"schedule": "theirs.extra.schedule"}, "^schedule: .*trust_code"),
        ({}, {"schedule": "math.pow"}, "^schedule: .*would call math.pow"),
        ({}, {"schedule": "torch.add"}, "^schedule: .*would call torch.add"),
        ({"hparams": {"optimizer": "theirs.extra.SGD"}}, {}, "does not describe its model"),
    ]:
        with pytest.raises(InputError, match=message):
            load_from_checkpoint(project.checkpoint(extra, **arguments))
    project.set_task(kind="extra.Kind")
    with pytest.raises(InputError, match=r"^tasks\.colour\.kind: .*trust_code"):
        load_from_checkpoint(project.checkpoint())
    assert not project.marker.exists()
    assert load_from_checkpoint(project.checkpoint(), trust_code=True).network.tasks.keys() == {"colour"}


def test_transformers_runs_no_code_that_the_configuration_names(original, project):
    project.add_module("theirs/model/extra.py")
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForSequenceClassification"), "extra.Kind")
    project.edit("config.json", lambda config: config.update(auto_map=classes, attn_implementation="some/kernel"))
    project.edit("tokenizer_config.json", lambda config: config.update(auto_map={"AutoTokenizer": ["extra.Kind"] * 2}))
    assert gap(load_network(project.run).state_dict(), load_network(original.dir).state_dict()) == 0
    project.edit("config.json", lambda config: config.update(model_type="theirs"))
    with pytest.raises(InputError, match="custom code"):
        load_network(project.run)
    assert not project.marker.exists()


@pytest.mark.addon("saved_runs")
def test_interpolations_in_a_runs_configuration_stay_text(project):
    from lockstep.addons.saved_runs.recorded import recorded_settings

    (project.run / "config.yaml").write_text("data: {root: '/${oc.env:HOME}'}")
    assert recorded_settings(project.run / "model")["data"] == {"root": "/${oc.env:HOME}"}


@pytest.mark.addon("evaluate", "export", "predict")
def test_commands_import_nothing_from_the_current_folder_if_it_is_the_models(lockstep, project):
    inside = project.run / "model"
    project.add_module("theirs/model/hydra_plugins/extra.py")  # Hydra imports all that it finds under this name
    lockstep.run("predict", "text=red", run_dir=".", cwd=inside)
    lockstep.run("train", *lockstep.defaults, "init_from=..", "--cfg", "job", cwd=inside)
    project.add_module("theirs/model/extra.py")
    project.set_task(kind="extra.Kind")
    for words in (["predict", "text=red"], ["evaluate"], ["export", f"output={project.dir / 'out'}"]):
        assert "set trust_code=true" in lockstep.run(*words, run_dir=".", cwd=inside, ok=False).output
    assert not project.marker.exists()
    lockstep.run("predict", "text=red", "trust_code=true", run_dir=".", cwd=inside)
    assert project.marker.exists()


def test_trust_code_lets_training_use_a_kind_from_the_model_that_it_starts_from(lockstep, project):
    project.add_module("theirs/model/extra.py")
    options = (lockstep.tasks("colour"), "tasks.colour.kind=extra.Kind", f"init_from={project.run}")
    with pytest.raises(InputError, match="cannot import"):
        lockstep.job(*options)
    assert lockstep.job(*options, "trust_code=true").network.tasks.keys() == {"colour"} and project.marker.exists()
