"""The settings with which a run continues after a default has changed. `tests/stored` continues real runs."""

import json

import pytest

from lockstep.settings import Settings
from lockstep.storage.checkpoints import Begun, with_begun_defaults
from tests.support.commands import gap
from tests.support.plugins import PROBE

SETTINGS = Settings(tasks={"reviews": {"kind": "classification", "train": "reviews.csv"}})


def test_a_run_of_release_2_keeps_the_length_and_the_rate_that_its_recipe_no_longer_sets(tmp_path):
    identity = {"tasks": ["reviews"], "data.max_length": 512, "optim.lr": 1e-4}
    continued = with_begun_defaults(SETTINGS, Begun.of(identity, {}, tmp_path))
    assert (continued.data.max_length, continued.optim.lr) == (512, 1e-4)


@pytest.mark.parametrize(("defaults", "warmup"), [(["optim.warmup"], 0.5), ([], SETTINGS.optim.warmup)])
def test_only_a_value_that_was_a_default_is_taken_over(tmp_path, defaults, warmup):
    """One that the user gave must be given again, or the run is refused for the difference."""
    identity = {"tasks": ["reviews"], "optim.warmup": 0.5, "defaults": defaults}
    assert with_begun_defaults(SETTINGS, Begun.of(identity, {}, tmp_path)).optim.warmup == warmup


def train_with_other_defaults(argv):
    """As a later Lockstep might."""
    from lockstep.commands.cli import main
    from lockstep.model.pretrained import Pretrained
    from lockstep.tasks.mlm import MaskedLM

    Pretrained.default_length = lambda *_, **__: 5
    MaskedLM.Options.model_fields["mask_share"].default = 0.6
    MaskedLM.Options.model_rebuild(force=True)
    main(argv)


def test_a_resumed_run_keeps_what_it_decided_under_other_defaults(lockstep):
    settings = (lockstep.tasks("colour", "cloze"), "trainer.max_steps=12", "trainer.precision=64-true", PROBE)
    settings += ("tasks.cloze.max_length=null",)

    def later(run_dir):
        argv = ["train", *lockstep.defaults, *settings, f"run_dir={run_dir}"]
        return lockstep.call(train_with_other_defaults, argv, run_dir=run_dir).finish()

    whole = lockstep.train(*settings)
    resumed = later(lockstep.train(*settings, PROBE="SIGTERM 3 0", ok=False).dir)
    assert "Resuming after step 4" in resumed.output
    assert gap(resumed.weights, whole.weights) == 0

    decided = json.loads((later(lockstep.new_folder()).dir / "model/tasks.json").read_text())["tasks"]["cloze"][
        "decided"
    ]
    assert (decided["max_length"], decided["options"]["mask_share"]) == (5, 0.6)
