"""An edit to any code that a cached result depends on rebuilds it, and only long work shows its progress."""

import importlib
import os
import sys
from pathlib import Path

import pytest

from lockstep.data import cache, code_hash
from lockstep.data.cache import Cache
from lockstep.tasks.classification import Classification
from tests.support.needs import with_addon

PROJECT = {
    "my_kinds.py": """
from dataclasses import replace
from lockstep.tasks.classification import Classification
from my_mixins import Repeats

class Own(Repeats, Classification):
    def encode(self, docs):
        from my_text.cleaning import clean
        return super().encode([replace(doc, texts=(clean(doc.text) * self.times,)) for doc in docs])
""",
    "my_mixins.py": "class Repeats:\n    times = 1\n",
    "my_text/__init__.py": "",
    "my_text/cleaning.py": "from . import words\n\ndef clean(text):\n    return f'{words.FIRST} '\n",
    "my_text/words.py": "FIRST = 'red'\n",
    "my_plots.py": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A function that writes a file of a user's project, as if before Python started."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (0, 0))
        forget()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in PROJECT.items():
        write(name, text)
    yield write
    forget()


def test_an_edit_to_what_a_users_kind_imports_rebuilds_the_tokens(lockstep, project):
    def tokens():
        feed = lockstep.job(lockstep.tasks("colour"), "tasks.colour.kind=my_kinds.Own").splits["train"]["colour"]
        return feed.file.path, feed.task.tokenizer.pretrained.decode(feed.file[0].ids[1:-1])

    first = tokens()
    project("my_plots.py", "SIZE = 1\n")
    assert tokens() == first and first[1] == "red"
    project("my_text/words.py", "FIRST = 'cat'\n")
    assert tokens()[1] == "cat"
    project("my_mixins.py", "class Repeats:\n    times = 2\n")
    assert tokens()[1] == "cat cat"


def test_nothing_is_reused_where_the_files_do_not_say_what_runs(project, tmp_path):
    in_notebook = type("Own", (Classification,), {"__module__": "my_notebook"})
    assert code_hash.code_of(in_notebook) != code_hash.code_of(in_notebook)
    loaded = importlib.import_module("my_kinds").Own
    assert code_hash.code_of(loaded) == code_hash.code_of(loaded)
    (tmp_path / "my_mixins.py").write_text("class Repeats:\n    times = 2\n")
    assert code_hash.code_of(loaded) != code_hash.code_of(loaded)


@pytest.mark.parametrize(
    ("file", "rebuilds"),
    [
        *((file, True) for file in ("readers/delimited.py", "row_mask.py", "model/heads.py")),
        with_addon("formats", "addons/formats/binary_tables.py", True),
        with_addon("multilabel", "addons/multilabel/label_cells.py", True),
        with_addon("qa", "addons/qa/squad.py", True),
        with_addon("folds", "addons/folds/dealing.py", True),
        ("module.py", False),
    ],
)
def test_an_edit_to_lockstep_rebuilds_every_entry(monkeypatch, tmp_path, file, rebuilds):
    edited, read = code_hash.PACKAGE / file, Path.read_bytes
    assert edited.is_file()
    monkeypatch.setattr(cache, "lockstep_code", code_hash.lockstep_code.__wrapped__)
    assert [Cache(tmp_path).plain(("key",), compute) for compute in (lambda: "old", lambda: "new")] == ["old", "old"]
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path == edited))
    assert Cache(tmp_path).plain(("key",), lambda: "new") == ("new" if rebuilds else "old")


@pytest.mark.parametrize(("silent_s", "lines"), [(3600, 0), (0, 2)])
def test_only_long_work_shows_its_progress(lockstep, tmp_path, monkeypatch, caplog, silent_s, lines):
    caplog.set_level("INFO", "lockstep")
    monkeypatch.setattr(cache, "SILENT_S", silent_s)
    lockstep.job(lockstep.tasks("colour"), f"data.cache_dir={tmp_path}")
    assert caplog.text.count("Reading ") == caplog.text.count("Tokenising ") == lines
    assert ("for colour: 17 of 17 rows" in caplog.text) == bool(lines)
