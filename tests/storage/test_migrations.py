"""The settings with which a run of an earlier release continues. `tests/stored` continues real runs."""

from lockstep.settings import Settings
from lockstep.storage.migrations import as_begun


def test_a_run_keeps_the_length_and_the_rate_that_its_recipe_no_longer_sets():
    settings = Settings(tasks={"reviews": {"kind": "classification", "train": "reviews.csv"}})
    begun = {"tasks": ["reviews"], "data.max_length": 512, "optim.lr": 1e-4}
    continued = as_begun(settings, begun)
    assert (continued.data.max_length, continued.optim.lr, continued.tasks["reviews"].release) == (512, 1e-4, 2)
    assert as_begun(settings, begun | {"data.split_seed": 0, "prototypes": ""}) == settings
