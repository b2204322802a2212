"""What the registry makes of a folder of add-ons, some of which have been deleted."""

import pytest

from lockstep import registry
from lockstep.errors import InputError

MANIFESTS = {
    "first": 'after = ["second", "absent"]\n[kinds]\nplain = "task:Plain"',
    "second": '[kinds]\nother = "task:Other"',
    "orphan": 'needs = ["deleted"]\n[kinds]\nlost = "task:Lost"',
    "dependant": 'needs = ["orphan"]\n[commands]\nshow = "command"',
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, manifest in MANIFESTS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "addon.toml").write_text(manifest)
    monkeypatch.setattr(registry, "FOLDER", tmp_path)
    for cached in ("_manifests", "addons"):
        monkeypatch.setattr(registry, cached, getattr(registry, cached).__wrapped__)


def test_the_addons_come_in_order_and_without_those_that_lack_a_need():
    assert list(registry.addons()) == ["second", "first"]
    assert registry.entries("kinds") == {
        "other": "lockstep.addons.second.task:Other",
        "plain": "lockstep.addons.first.task:Plain",
    }


def test_an_error_names_only_the_addon_that_was_asked_for():
    with pytest.raises(InputError, match=r"'lost' is unknown\. .* The add-on orphan is off without deleted\.$"):
        registry.resolve("lost", registry.entries("kinds"), "kind")
    assert registry.note_on_missing("show") == " The add-on dependant is off without orphan."
    assert registry.note_on_missing("typo") == " The add-ons that need deleted are off."


def test_a_module_whose_own_import_fails_is_not_reported_as_missing(tmp_path, monkeypatch):
    (tmp_path / "first" / "__init__.py").touch()
    (tmp_path / "first" / "kinds.py").write_text("import not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="No module named 'not_installed'"):
        registry.resolve("first.kinds.Mine", {}, "kind")
