"""A saved model in a tree with other add-ons than those that it was trained with."""

import json
import shutil

import pytest

import lockstep as package
from lockstep import registry
from lockstep.errors import InputError
from lockstep.settings import MODULE_KEYWORDS
from lockstep.storage.checkpoints import LAST, load_checkpoint, model_of_checkpoint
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


def test_a_checkpoint_names_no_argument_of_an_addon_that_its_run_did_not_use(original):
    """`load_from_checkpoint` would refuse it, once that add-on is deleted."""
    of_addons = {name for addon in registry.addons().values() for name in addon.get("keywords", {}).get("module", ())}
    saved = load_checkpoint(original.dir / LAST)["hyper_parameters"]
    assert "lr" in saved and not of_addons & saved.keys()


@pytest.mark.addon("lora")
def test_a_checkpoint_with_adapters_is_refused_as_a_start_without_their_addon(lockstep, tmp_path, monkeypatch):
    path = lockstep.train(lockstep.tasks("colour"), "trainer.max_steps=2", "model.lora.rank=2").dir / LAST
    assert {"lora_rank", "lora_alpha"} <= load_checkpoint(path)["hyper_parameters"].keys()
    monkeypatch.delitem(MODULE_KEYWORDS, "lora_rank")
    with pytest.raises(InputError, match="If an add-on changed its network"):
        model_of_checkpoint(path, tmp_path, trust_code=False)
