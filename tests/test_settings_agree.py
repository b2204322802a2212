"""A setting is declared once. The YAML, the manual and the Python classes follow that declaration."""

import re

import pytest
from omegaconf import OmegaConf

import lockstep as package
from docs import settings_page
from lockstep import registry
from lockstep.errors import InputError
from lockstep.settings import DATA_KEYWORDS, MODULE_KEYWORDS, Settings, all_fields, flattened
from tests.support.commands import ROOT
from tests.support.needs import with_addon
from tests.support.own_trainer import data_of

YAML = ROOT / "conf" / "train.yaml"


def is_an_addons(key):
    """Their keys are in no YAML file, so that a fork without them has none that do nothing."""
    section, _, rest = key.partition(".")
    of_class, name = ("Model", rest.partition(".")[0]) if section == "model" else ("Settings", section)
    return any(name in mixin.model_fields for mixin in registry.all_of("extends", of_class))


def test_the_yaml_has_every_key_with_its_default_and_its_help():
    tree = OmegaConf.to_container(OmegaConf.load(YAML))
    del tree["defaults"]
    assert Settings.model_validate(tree).model_dump() == Settings().model_dump()
    written = {key: value for key, value in tree.items() if value == {}} | flattened(tree)
    fields = {key: field for key, field in all_fields() if key != "mixing.policy"}  # its group gives it
    fields = {key: field for key, field in fields.items() if key in written or not is_an_addons(key)}
    assert written.keys() == fields.keys()
    comments = set(re.findall(r"(?m)^ *(\w+): .* # (.*)", YAML.read_text()))
    assert {(key.rpartition(".")[2], field.description) for key, field in fields.items()} <= comments


def test_the_manual_lists_todays_settings():
    remedy = "run: python -m docs.settings_page > docs/reference/settings.md"
    assert (ROOT / "docs" / "reference" / "settings.md").read_text() == settings_page.page(), remedy


def test_help_lists_each_keyword_with_its_default():
    for cls, keywords in ((package.MultiTaskDataModule, DATA_KEYWORDS), (package.MultiTaskModule, MODULE_KEYWORDS)):
        assert all(f"    {name}=" in cls.__doc__ for name in keywords)
    assert "warmup=0.1: the share of the steps" in package.MultiTaskModule.__doc__


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"warmup": 5}, "optim.warmup is 5; it should be less than or equal to 1"),
        ({"attention": "flsh"}, "model.attention is 'flsh'"),
        ({"lr": -1}, "optim.lr is -1"),
        ({"wamrup": 0.1}, "wamrup is not an argument of this class. Did you mean 'warmup'"),
        with_addon("lora", {"lora_alpha": 16}, "`alpha` needs `rank`"),
        with_addon("update", {"protection_weight": 3}, "`protection` needs `keep_tasks`"),
        ({"compile": True, "packed": False}, "`compile` needs `packed`"),
    ],
)
def test_the_module_checks_its_arguments_as_the_command_line_does(home, arguments, message):
    with pytest.raises(InputError, match=message):
        package.MultiTaskModule(data_of(home, "colour"), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"max_length": 0}, "data.max_length is 0"), ({"num_workers": -1}, "data.num_workers"), ({"lr": 1}, "lr is not")],
)
def test_so_does_the_data_module(home, arguments, message):
    with pytest.raises(InputError, match=message):
        data_of(home, "colour", **arguments)
