"""`settings_of`: the settings from Python values."""

import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from lockstep.config.checking import settings_of
from lockstep.errors import InputError
from tests.config.test_settings import OWN, settings
from tests.support import corpus


def test_keywords_give_what_the_command_line_gives(tmp_path):
    file = corpus.write_tasks(tmp_path / "own.yaml", OWN)
    typed = settings(f"task={file}", "model=tiny", "strategy=ddp", "trainer.devices=2", "optim.betas=[0.5,0.6]")
    keys = {"model": "tiny", "strategy": "ddp", "trainer": {"devices": np.int64(2)}, "optim": {"betas": (0.5, 0.6)}}
    for tasks in (file, str(file), (file,), {"own": {"kind": "mlm", "train": Path("x.txt")}}):
        assert settings_of(tasks, **keys) == typed
    assert settings_of(None, experiment="three", debug="fast") == settings("experiment=three", "debug=fast")
    assert list(settings_of(OWN, experiment="three").tasks) == ["own"]
    assert settings_of(OWN, mixing="a.b").mixing == settings_of(OWN, mixing={"policy": "a.b"}).mixing
    assert settings_of(OWN, mixing="a.b").mixing.model_dump() == {"policy": "a.b"}


def test_values_stay_literal():
    assert settings_of({"t": OWN["own"] | {"labels": [False, 1]}}).tasks["t"].labels == ["False", "1"]
    labels = ["yes", "010", "null", "${oc.env:HOME}", "\\${x", "???", ""]
    found = settings_of({"t": OWN["own"] | {"labels": labels}}, run_dir=Path("/a/${b}, c"))
    assert (found.tasks["t"].labels, found.run_dir) == (labels, Path("/a/${b}, c"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trainer": {"max_step": 1}}, "trainer.max_step is not a setting. Did you mean 'max_steps'"),
        ({"modle": "tiny"}, "Did you mean 'model'"),
        ({"model": "tinny"}, "Did you mean 'tiny'"),
        ({"trainer": 2}, "trainer is 2"),
        ({"seed": object()}, "seed"),
    ],
)
def test_errors_name_the_key(keys, message):
    with pytest.raises(InputError, match=message):
        settings_of(OWN, **keys)


def test_it_works_inside_a_hydra_app_and_leaves_it_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().repo.pop("task", None)  # a command that another test ran in this process leaves it
    ConfigStore.instance().store(name="train", node={"mine": "my own"})
    monkeypatch.setattr(sys, "argv", ["app", f"hydra.run.dir={tmp_path}", "hydra/job_logging=none"])
    monkeypatch.setattr(sys, "argv", [*sys.argv, "hydra/hydra_logging=none"])
    seen, file = [], corpus.write_tasks(tmp_path / "own.yaml", OWN)

    @hydra.main(config_name="train", version_base="1.3")
    def app(config):
        def state():
            return GlobalHydra.instance().hydra, hydra.version.getbase(), HydraConfig.get().job.name, config.mine

        before = state()
        assert list(settings_of(["intent", file]).tasks) == ["intent", "own"]
        with pytest.raises(InputError):
            settings_of("no_such_task")
        seen.append((state() == before, hydra.compose("train", ["+task=a"]).task))

    app()
    assert seen == [(True, "a")]
