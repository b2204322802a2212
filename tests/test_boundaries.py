"""The template names no add-on, and an add-on imports only those that it says it needs."""

import ast
import re

import pytest

from lockstep import registry

PACKAGE = registry.FOLDER.parent


def imported_on_loading(tree):
    """The modules that a file imports outside its functions and its `if TYPE_CHECKING` block."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def needed_by(addon):
    return {addon}.union(*map(needed_by, registry.addons()[addon].get("needs", ())))


def test_the_template_names_no_addon():
    files = [file for file in PACKAGE.rglob("*.py") if not file.is_relative_to(registry.FOLDER)]
    named = {
        f"{file.relative_to(PACKAGE)}: {name}"
        for file in files
        for name in re.findall(r"lockstep\.addons[\w.]*|addons/\w+", file.read_text())
    }
    assert not named, "\n".join(sorted(named))


@pytest.mark.parametrize("addon", registry.addons())
def test_an_addon_imports_only_those_that_it_needs(addon):
    """A file that only another add-on loads, such as a kind's part of an export, is called `for_<that add-on>.py`."""
    unlisted = set()
    for file in (registry.FOLDER / addon).rglob("*.py"):
        allowed = needed_by(addon)
        if (other := file.stem.removeprefix("for_")) != file.stem:
            if other not in registry.addons():
                continue
            allowed |= needed_by(other)
        for module in imported_on_loading(ast.parse(file.read_text())):
            if module.startswith("lockstep.addons.") and module.split(".")[2] not in allowed:
                unlisted.add(f"{file.relative_to(registry.FOLDER)}: {module}")
    assert not unlisted, "\n".join(sorted(unlisted))
