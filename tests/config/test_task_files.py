"""Task files as people write them, and names that YAML or Hydra would misread."""

import json

import pytest

from lockstep.config.arguments import parse
from lockstep.config.composing import as_yaml
from lockstep.errors import InputError
from tests.config.test_settings import settings

CLEAN = "tasks:\n  own:\n    kind: classification\n    train: é.csv\n    val: 0.1\n    labels: ['no', 'yes']\n"
HEADER = "# @package _global_\n"
WRITTEN = {
    "no package line": CLEAN,
    "dashes first": "---\n" + HEADER + CLEAN,
    "dashes second": HEADER + "---\n" + CLEAN,
    "a comment first": "# Mine\n\n" + HEADER + CLEAN,
    "Notepad": (HEADER + CLEAN).replace("\n", "\r\n").encode("utf-8-sig"),
    "a merge": CLEAN.replace("labels: ['no', 'yes']", "<<: {labels: ['no', 'yes']}"),
}
REFUSED = {
    r"duplicate key val in .*own.yaml., line 7": CLEAN + "    val: 0.2\n",
    r"duplicate key own": CLEAN + "  own: {kind: mlm}\n",
    r"found character '.t'.*own.yaml., line 7": CLEAN + "\tprob: 1\n",
    r"own.yaml: the text is not UTF-8": CLEAN.encode("latin-1"),
    r"own.yaml: the file needs a `tasks:` mapping": CLEAN.removeprefix("tasks:\n"),
    r"needs a `tasks:` mapping of names": CLEAN.replace("  ", "\xa0\xa0"),
    r"the file needs": "# Nothing yet\n",
    r"a `tasks:` mapping": "- kind: mlm\n",
}
MISREAD = {
    "labels: [no, a]": "labels: a bare no, off or false is read as False",
    "labels: [a, null]": "labels: a bare null",
    "labels: [007, 8]": "labels: a bare 007 is read as 7",
    "skip_labels: [1e3]": "skip_labels: a bare 1e3 is read as 1000.0",
    "class_weights: {1.10: 2}": "class_weights: a bare 1.10 is read as 1.1",
    "skip_labels: [.NaN]": "skip_labels: a bare .NaN is read as nan",
    "text: [a, 010]": "text: a bare 010 is read as 8",
    "label: on": "label: a bare yes, on or true",
    "group: 12:30": "group: a bare 12:30 is read as 750",
    "options: {threshold: {0x1F: 0.5}}": "options.threshold: a bare 0x1F",
}
NAMES = ["yes", "no", "010", "1.10", "1.1", "null", "true", "Off", "1e3", "1_000", "0x1F", "12:30", "7", "nan"]


def written(tmp_path, content):
    (tmp_path / "own.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return f"task={tmp_path / 'own.yaml'}"


@pytest.mark.parametrize("case", WRITTEN)
def test_a_file_gives_what_a_clean_one_gives(tmp_path, case):
    found = settings(written(tmp_path, WRITTEN[case])).model_dump(mode="json")["tasks"]
    given = {name: {key: task[key] for key in ("kind", "train", "val", "labels")} for name, task in found.items()}
    assert given == {"own": {"kind": "classification", "train": "é.csv", "val": 0.1, "labels": ["no", "yes"]}}


def test_three_question_marks_are_a_label(tmp_path):
    content = CLEAN.replace("'no'", "'???'") + "    skip_labels: ['???']\n"
    task = settings(written(tmp_path, content)).tasks["own"]
    assert (task.labels, task.skip_labels) == (["???", "yes"], ["???"])


@pytest.mark.parametrize("message", REFUSED)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        settings(written(tmp_path, REFUSED[message]))


def test_a_file_in_a_group_is_refused_without_its_package_line(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/own.yaml").write_text(CLEAN)
    (tmp_path / "task/unused.yaml").write_text("[")
    with pytest.raises(InputError, match="needs `# @package _global_`"):
        settings("--config-dir", tmp_path, "task=[ner,own]")
    (tmp_path / "task/own.yaml").write_text(HEADER + CLEAN)
    assert list(settings("--config-dir", tmp_path, "task=[ner,own]").tasks) == ["ner", "own"]
    with pytest.raises(InputError, match="'own' is defined twice"):
        settings("--config-dir", tmp_path, f"task=[own,{written(tmp_path, CLEAN)[5:]}]")


@pytest.mark.parametrize("line", MISREAD)
def test_a_name_that_yaml_misreads_is_refused(tmp_path, line):
    with pytest.raises(InputError, match=rf"^tasks.own.{MISREAD[line]}.*Put it in quotes"):
        settings(written(tmp_path, f"tasks:\n own:\n  kind: mlm\n  train: x\n  {line}"))


@pytest.mark.parametrize("word", ["labels=[a,1e3]", "labels=[1_000]", "skip_labels=[true]", "class_weights={1.10:2}"])
def test_so_is_one_on_the_command_line(word):
    with pytest.raises(InputError, match="Put it in quotes"):
        settings(f"tasks.intent.{word}")


def test_so_is_one_in_hydras_searchpath(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/own.yaml").write_text(HEADER + "tasks: {010: {kind: mlm, train: x}}")
    with pytest.raises(InputError, match=r"^tasks: a bare 010"):
        settings(f"hydra.searchpath=[file://{tmp_path}]", "experiment=own")


@pytest.mark.parametrize("where", ["file", "command line"])
def test_quoted_names_and_plain_numbers_stay_as_typed_also_through_config_yaml(tmp_path, where):
    keys = {"kind": "classification", "train": "x.csv", "labels": str(NAMES), "skip_labels": "[-1, 1.0, 7]"}
    keys |= {"text": "['null', 3]", "label": "'1.10'", "header": "true", "test": "null"}
    mapping = "{" + ", ".join(f"{key}: {value}" for key, value in keys.items()) + "}"
    words = {
        "file": [written(tmp_path, f"tasks:\n  '010': {mapping}")],
        "command line": ["task=[]", *(f"tasks.010.{key}={value}" for key, value in keys.items())],
    }
    found = settings(*words[where])
    task = found.tasks["010"]
    assert (task.labels, task.text, task.label, task.header, task.test) == (NAMES, ["null", 3], "1.10", True, None)
    assert task.skip_labels == ["-1", "1.0", "7"]
    (tmp_path / "config.yaml").write_text(as_yaml(found.model_dump(mode="json")))
    assert settings("--config-dir", tmp_path, "--config-name", "config") == found


def test_a_key_may_have_any_letters(tmp_path):
    words = ("tasks.été.class_weights.été=3", "tasks.été.label=0", "tasks.été.text=no")
    task = settings(written(tmp_path, CLEAN.replace("own", "été")), *words).tasks["été"]
    assert (task.class_weights, task.label, task.text) == ({"été": 3}, 0, "no")


@pytest.mark.addon("evaluate")
def test_the_saved_model_keeps_the_names(lockstep, tmp_path):
    from lockstep.addons.saved_runs.saved import SavedSettings, saved_settings

    labels = ["no", "yes", "010", "1.10", "null"]
    (tmp_path / "x.csv").write_text("on,off\n" + "".join(f"red {i},{labels[i % 5]}\n" for i in range(20)))
    task = {"kind": "classification", "train": "x.csv", "text": "on", "label": "off", "labels": labels}
    file = written(tmp_path, json.dumps({"tasks": {"no": task | {"class_weights": {"010": 2}}}}))
    words = (file, f"data.root={tmp_path}", "trainer.max_steps=1")
    run = lockstep.train(*words)
    assert json.loads((run.dir / "model/tasks.json").read_text())["tasks"]["no"]["spec"]["labels"] == labels
    saved = saved_settings(parse([f"run_dir={run.dir}"], "evaluate", ""), SavedSettings).tasks["no"]
    assert (saved.labels, saved.class_weights, saved.text, saved.label) == (labels, {"010": 2}, "on", "off")
    assert settings("--config-dir", run.dir, "--config-name", "config").tasks == lockstep.settings(*words).tasks
