"""A saved model in a tree with other add-ons than those that it was trained with."""

import json
import shutil

import pytest

import lockstep as package
from lockstep.storage.manifest import TASK_KEYS
from lockstep.storage.saved_model import load_network


@pytest.fixture(scope="module")
def original(lockstep):
    return lockstep.train(lockstep.tasks("colour"), "trainer.max_steps=2")


def with_state(run, folder, **state):
    """A copy of the run's model, whose task has only this state."""
    manifest = json.loads((shutil.copytree(run.dir / "model", folder) / "tasks.json").read_text())
    own = {key: value for key, value in manifest["tasks"]["colour"].items() if key in {*TASK_KEYS, "decided"}}
    (folder / "tasks.json").write_text(json.dumps(manifest | {"tasks": {"colour": own | state}}))
    return folder


def test_a_state_that_no_addon_reads_is_warned_about(original, tmp_path, caplog):
    load_network(original.dir)
    load_network(with_state(original, tmp_path / "unfitted", priors=None))
    assert "add-on" not in caplog.text
    load_network(with_state(original, tmp_path / "fitted", priors=[0.5, 0.3, 0.2]))
    assert "colour was saved with `priors`, which only a missing add-on reads" in caplog.text


@pytest.mark.addon("confidence", "predict")
def test_a_model_of_the_bare_template_predicts_with_the_addons(original, tmp_path):
    models = (original.dir, with_state(original, tmp_path / "bare"))
    fitted, bare = (package.load(model).predict("colour", ["a red cat"])[0] for model in models)
    assert bare["prediction"] == fitted["prediction"]
    assert bare["confidence"] == bare["score"] and fitted["confidence"] < fitted["score"]
