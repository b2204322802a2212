"""The links in the README, the changelog and the docs lead somewhere, and their commands have valid settings."""

import importlib
import inspect
import pkgutil
import re
import shlex
from dataclasses import replace

import pytest

from docs.settings_page import addon_of
from lockstep import registry
from lockstep.commands.cli import COMMANDS
from lockstep.config.arguments import parse, parsed
from lockstep.config.checking import checked
from lockstep.config.composing import composed
from lockstep.settings import Settings, all_fields
from lockstep.tasks import KINDS
from lockstep.tasks.spec import TaskSpec
from tests.support.commands import ROOT

ADDON_PAGES = {name: registry.FOLDER / name / "README.md" for name in registry.addons()}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")), *ADDON_PAGES.values()]
COMMAND = re.compile(rf"(?:^|^\$ |`)lockstep ((?:{'|'.join(COMMANDS)}) [^`\n]+)", re.MULTILINE)
EXTRA_OF_WORD = {"cluster=": "submitit", "optuna": "optuna"}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_of_deleted_addon(target):
    if not (path := target.resolve()).is_relative_to(registry.FOLDER):
        return False
    name = path.relative_to(registry.FOLDER).parts[0]
    return name not in registry.addons() and name in addons_in_readme()


def addons_in_readme():
    """Each add-on in the README's table, with those that it needs."""
    rows = re.findall(r"^\| \[`(\w+)`\]\(src/lockstep/addons/.*\|(.*)\|$", PAGES[0].read_text(), re.MULTILINE)
    return {name: re.findall(r"`(\w+)`", needs) for name, needs in rows}


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if is_of_deleted_addon(target):
            continue
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert links and not broken


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT).as_posix()}" not in readme] == []


def test_the_readme_says_what_each_addon_needs():
    needs = {name: manifest.get("needs", []) for name, manifest in registry.addons().items()}
    assert {name: addons_in_readme().get(name) for name in needs} == needs


def test_no_key_is_undocumented():
    """The template's settings are on the generated page, so this is about its kinds' options and the add-ons' keys."""
    assert unmentioned(options_of("lockstep.tasks."), ROOT / "docs/reference/tasks.md") == []
    declared = [(key, addon_of(section, key)) for section in (Settings, TaskSpec) for key, _ in all_fields(section)]
    for name, page in ADDON_PAGES.items():
        keys = [key for key, addon in declared if addon == name] + options_of(f"lockstep.addons.{name}.")
        for command in registry.addons()[name].get("commands", ()):
            keys += schema_of(command).model_fields.keys() - {*Settings.model_fields, "typed_keys"}  # no user sets it
        assert unmentioned(keys, page) == [], name


def options_of(package):
    """The kinds' options that classes in this package declare."""
    bases = {base for target in KINDS.values() for base in pkgutil.resolve_name(target).Options.__mro__}
    return [key for base in bases if base.__module__.startswith(package) for key in inspect.get_annotations(base)]


def unmentioned(keys, page):
    code = " ".join(re.findall(r"`([^`]+)`", page.read_text().replace("```", "`")))
    return [key for key in keys if not re.search(rf"\b{re.escape(key)}\b", code)]


def schema_of(command):
    """The subclass of `Settings` in the command's module, if it has one."""
    module = importlib.import_module(COMMANDS[command])
    own = (each for _, each in inspect.getmembers(module, inspect.isclass) if each.__module__ == module.__name__)
    return next((each for each in own if issubclass(each, Settings)), Settings)


def command_lines():
    """Each whole command, except one that takes its settings from a run's folder."""
    texts = (page.read_text().replace("\\\n", "") for page in PAGES)
    lines = dict.fromkeys(line for text in texts for line in COMMAND.findall(text))
    for line in lines:
        if "…" not in line and "--config-name" not in line:
            marks = [getattr(pytest.mark, extra) for word, extra in EXTRA_OF_WORD.items() if word in line]
            yield pytest.param(line, marks=marks)


@pytest.mark.parametrize("line", list(command_lines()))
def test_a_command_has_valid_settings(line, tmp_path, monkeypatch):
    """A command on a saved model is checked against the shipped tasks, which stand in for the model's."""
    monkeypatch.chdir(tmp_path)
    task_file = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)[1]
    (tmp_path / "my_tasks.yaml").write_text(task_file)
    command, *words = shlex.split(line, comments=True)
    words = [word for word in words if not word.startswith("init_from=")]  # checking it opens a run
    if command == "select":  # its `text` is short for a task's
        words = [re.sub("^text=", "tasks.intent.text=", word) for word in words]
    arguments = parse(words, command)
    if command == "abstain":  # it takes no setting of training
        from lockstep.addons.confidence.command import AbstainKeys

        assert AbstainKeys(**dict(arguments.changes())).accuracy
        return
    fixed = tuple(word for word in arguments.words if not parsed(word).is_sweep_override())
    with composed(replace(arguments, words=fixed)) as config:
        assert checked(config, config.hydra, schema_of(command)).tasks
