"""The links in the README, the changelog and the docs lead somewhere, and their commands have valid settings."""

import re
import shlex
from dataclasses import replace

import pytest

from lockstep import registry
from lockstep.addons.compare.command import CompareSettings
from lockstep.addons.evaluate.command import EvaluateSettings
from lockstep.addons.export.command import ExportSettings
from lockstep.addons.predict.command import PredictSettings
from lockstep.addons.serve.command import ServeSettings
from lockstep.addons.sweeps.sweeper import first_job
from lockstep.commands.cli import COMMANDS
from lockstep.config.arguments import parse
from lockstep.config.checking import settings_from
from lockstep.settings import Settings
from tests.support.commands import ROOT

ADDON_PAGES = {name: registry.FOLDER / name / "README.md" for name in registry.addons()}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")), *ADDON_PAGES.values()]
SCHEMAS = {
    "train": Settings,
    "doctor": Settings,
    "compare": CompareSettings,
    "evaluate": EvaluateSettings,
    "predict": PredictSettings,
    "export": ExportSettings,
    "serve": ServeSettings,
}
COMMAND = re.compile(rf"(?:^|^\$ |`)lockstep ((?:{'|'.join(COMMANDS)}) [^`\n]+)", re.MULTILINE)
EXTRA_OF_WORD = {"cluster=": "submitit", "optuna": "optuna"}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert links and not broken


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT).as_posix()}" not in readme] == []


def command_lines():
    """Each whole command, except one that takes its settings from a run's folder."""
    lines = dict.fromkeys(line for page in PAGES for line in COMMAND.findall(page.read_text()))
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
    arguments = replace(parse(words, command, ""), show=None)  # `--cfg` would print the settings and exit
    assert settings_from(first_job(arguments), SCHEMAS[command]).tasks
