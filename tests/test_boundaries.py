"""The template names no add-on, and an add-on imports only those that it says it needs."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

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


def test_a_test_file_imports_at_its_top_only_from_the_addon_that_it_is_of():
    """Or it could not be collected once another add-on is deleted."""
    tests, found = Path(__file__).parent, []
    for file in tests.rglob("test_*.py"):
        own = file.parent.name if file.parent.parent.name == "addons" else None
        if own and own not in registry.addons():
            continue
        for module in imported_on_loading(ast.parse(file.read_text())):
            package, _, rest = module.partition(".addons.")
            allowed = {own} if package == "tests" or not own else needed_by(own)
            if rest and rest.partition(".")[0] not in allowed:
                found.append(f"{file.relative_to(tests)}: {module}")
    assert found == []


def test_importing_the_module_loads_only_what_addons_mix_into_the_template():
    code = "import sys, lockstep.module; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    loaded = {name for name in modules if name.startswith("lockstep.addons.") and name.count(".") > 2}
    mixins = {
        f"lockstep.addons.{name}.{target}".partition(":")[0]
        for name, manifest in registry.addons().items()
        for target in manifest.get("extends", {}).values()
    }
    assert loaded <= mixins


def import_all_without_each(folder):
    """In a forked process, which has the libraries already. It forgets Lockstep, and imports each copy in turn."""
    for addon in registry.addons():
        package = folder / addon / "lockstep"
        (package / "addons").mkdir(parents=True)
        for path in [*PACKAGE.iterdir(), *registry.FOLDER.iterdir()]:
            if path not in (registry.FOLDER, registry.FOLDER / addon):
                (package / path.relative_to(PACKAGE)).symlink_to(path)
        for name in [name for name in sys.modules if name.partition(".")[0] == "lockstep"]:
            del sys.modules[name]
        sys.path.insert(0, str(package.parent))
        left = importlib.import_module("lockstep.registry").addons()
        assert addon not in left
        for file in PACKAGE.rglob("*.py"):
            parts = file.relative_to(PACKAGE).with_suffix("").parts
            owners = {parts[1], *re.findall("^for_(.*)", file.stem)} if parts[0] == "addons" else set()
            if file.stem.startswith("__") or not owners <= left.keys():
                continue
            try:
                importlib.import_module(".".join(["lockstep", *parts]))
            except ModuleNotFoundError as error:  # another library's is an extra that is not installed
                assert not error.name.startswith("lockstep"), f"without {addon}, {file} cannot be imported"


def test_with_any_one_addon_deleted_the_rest_can_be_imported(lockstep, tmp_path):
    lockstep.call(import_all_without_each, tmp_path).finish()
