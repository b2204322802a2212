"""Task files as people write them, and names that stay as they were typed."""

import json

import pytest

from lockstep.addons.saved_runs.saved import SavedSettings, saved_settings
from lockstep.config.arguments import parse
from lockstep.config.composing import as_yaml
from lockstep.errors import InputError
from tests.config.test_settings import settings

CLEAN = "tasks:\n  own:\n    kind: classification\n    train: é.csv\n    val: 0.1\n    labels: [no, yes]\n"
HEADER = "# @package _global_\n"
WRITTEN = {
    "no package line": CLEAN,
    "dashes first": "---\n" + HEADER + CLEAN,
    "dashes second": HEADER + "---\n" + CLEAN,
    "a comment first": "# Mine\n\n" + HEADER + CLEAN,
    "a package of its own": "# Mine\n# @package tasks\n" + CLEAN.removeprefix("tasks:\n"),
    "Notepad": (HEADER + CLEAN).replace("\n", "\r\n").encode("utf-8-sig"),
    "a merge": CLEAN.replace("labels: [no, yes]", "<<: {labels: [no, yes]}"),
}
REFUSED = {
    r"line 7: 'val' is given twice, first on line 5": CLEAN + "    val: 0.2\n",
    r"line 7: 'own' is given twice": CLEAN + "  own: {kind: mlm}\n",
    r"own.yaml, line 7: this is not valid YAML: found character '.t'": CLEAN + "\tprob: 1\n",
    r"own.yaml, line 2: the line is indented with no-break spaces": CLEAN.replace("  ", "\xa0\xa0"),
    r"own.yaml, line 7: this is not valid YAML: but found another document": CLEAN + "---\nseed: 1\n",
    r"own.yaml, line 6: this is not valid YAML: special characters": CLEAN.replace("yes", "\x07"),
    r"own.yaml, line 1: the text is not UTF-8": CLEAN.encode("utf-16"),
    r"own.yaml: the file needs a `tasks:` mapping": CLEAN.removeprefix("tasks:\n"),
    r"needs a `tasks:` mapping of names": "tasks: {}\n",
    r"the file needs": "# Nothing yet\n",
    r"line 4: the text is not UTF-8": CLEAN.encode("latin-1"),
    r"line 7: this is not valid YAML.*from line 6": CLEAN.replace("]", ""),
    r"not a list": "- kind: mlm\n",
    r"needs a `tasks:` mapping": CLEAN.replace("tasks:", "task:"),
    r"must be `# @package _global_`": "# @package task\n" + CLEAN,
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


@pytest.mark.parametrize("message", REFUSED)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        settings(written(tmp_path, REFUSED[message]))


def test_files_in_a_folder_of_ones_own_need_no_package_line(tmp_path):
    for name, content in {
        "task/own": CLEAN,
        "experiment/mine": "defaults:\n- override /task: own",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(content)
    (tmp_path / "task/unused.yaml").write_text("[")
    assert settings("--config-dir", tmp_path, "experiment=mine").tasks["own"].labels == ["no", "yes"]
    with pytest.raises(InputError, match="'own' is defined twice"):
        settings("--config-dir", tmp_path, f"task=[own,{written(tmp_path, CLEAN)[5:]}]")


@pytest.mark.parametrize("where", ["file", "command line", "one mapping"])
def test_names_stay_as_typed_also_through_config_yaml(tmp_path, where):
    keys = {
        "kind": "classification",
        "train": "x.csv",
        "labels": f"[{', '.join(NAMES)}]",
        "class_weights": "{no: 2, 010: 3, 1.10: 4, 1.1: 5, null: 6e-1, true: 7}",
        "skip_labels": "[null, -1, 1.0]",
        "text": "[null, 3]",
        "label": "1.10",
        "header": "true",
        "test": "null",
    }
    mapping = "{" + ", ".join(f"{key}: {value}" for key, value in keys.items()) + "}"
    words = {
        "file": [written(tmp_path, f"tasks:\n  010: {mapping}")],
        "command line": ["task=[]", *(f"tasks.010.{key}={value}" for key, value in keys.items())],
        "one mapping": ["task=[]", f"tasks={{010: {mapping}}}"],
    }
    found = settings(*words[where])
    task = found.tasks["010"]
    assert (task.labels, task.text, task.label, task.header, task.test) == (NAMES, ["null", 3], "1.10", True, None)
    assert task.skip_labels == ["null", "-1", "1.0"]
    assert task.class_weights == {"no": 2, "010": 3, "1.10": 4, "1.1": 5, "null": 0.6, "true": 7}
    (tmp_path / "config.yaml").write_text(as_yaml(found.model_dump(mode="json")))
    assert settings("--config-dir", tmp_path, "--config-name", "config") == found


def test_a_label_is_one_part_of_a_dotted_key(tmp_path):
    words = (
        "tasks.own.class_weights.1.10=2",
        "tasks.own.class_weights.été=3",
        "tasks.own.label=0",
        "tasks.own.text=no",
    )
    task = settings(written(tmp_path, CLEAN.replace("yes", "'???', '1'")), *words).tasks["own"]
    assert (task.class_weights, task.label, task.text) == ({"1.10": 2, "été": 3}, 0, "no")
    assert task.labels == ["no", "???", "1"]


def test_the_saved_model_keeps_the_names(lockstep, tmp_path):
    labels = ["no", "yes", "010", "1.10", "null"]
    (tmp_path / "x.csv").write_text("on,off\n" + "".join(f"red {i},{labels[i % 5]}\n" for i in range(20)))
    task = f"tasks:\n no: {{kind: classification, train: x.csv, text: on, label: off, labels: [{', '.join(labels)}],"
    words = (written(tmp_path, task + " class_weights: {010: 2}}"), f"data.root={tmp_path}", "trainer.max_steps=1")
    run = lockstep.train(*words)
    assert json.loads((run.dir / "model/tasks.json").read_text())["tasks"]["no"]["spec"]["labels"] == labels
    saved = saved_settings(parse([f"run_dir={run.dir}"], "evaluate", ""), SavedSettings).tasks["no"]
    assert (saved.labels, saved.class_weights, saved.text, saved.label) == (labels, {"010": 2}, "on", "off")
    assert settings("--config-dir", run.dir, "--config-name", "config").tasks == lockstep.settings(*words).tasks


def test_hydras_searchpath_is_read_in_the_same_way(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/own.yaml").write_text(CLEAN)
    assert settings(f"hydra.searchpath=[file://{tmp_path}]", "task=own").tasks["own"].labels == ["no", "yes"]
