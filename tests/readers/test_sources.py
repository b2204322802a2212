"""Finding files and hub sets, and telling when they have changed."""

import os
import pickle
import shutil
from pathlib import Path

import pytest

from lockstep.errors import InputError
from lockstep.readers import sources
from lockstep.readers.sources import ReadOptions, locate
from tests.readers.reading import CLASSES, TAGGING, TEXTS, read_values

CARD = """---
configs:
- config_name: tiny
  data_files: [{split: train, path: train.jsonl}]
dataset_info:
  config_name: tiny
  features:
  - {name: text, dtype: string}
  - {name: label, dtype: {class_label: {names: [bad, good]}}}
  - {name: tags, sequence: {class_label: {names: [O, B-LOC]}}}
---
"""


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def values(source, reader=TEXTS):
    return read_values(source, reader)


@pytest.mark.parametrize(
    ("spec", "texts"),
    [
        ("d", "abc"),
        ("d/**/*.csv", "abc"),
        ("d/*.csv", "ab"),
        ("d/b[1].csv", "b"),
        ("~/d/a.csv", "a"),
        (["d/more", Path("d/a.csv")], "ca"),
    ],
)
def test_files_folders_globs_and_lists(tmp_path, monkeypatch, spec, texts):
    root = tmp_path / "[root]"
    monkeypatch.setenv("HOME", str(root))
    write(root / "d", {"b[1].csv": "text\nb", "a.csv": "id,text\n1,a", "more/c.csv": "text\nc"})
    write(root / "d", {".DS_Store": "junk", "README.md": "About"})
    assert values(locate(spec, root)) == [(text,) for text in texts]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("trian.csv", "does not exist. Did you mean 'train.csv'"),
        ("*.tsv", "No file matches"),
        ("empty", "holds no data files"),
        ([], "is not a file"),
        ({"hub": "x", "splt": "train"}, "Did you mean 'split'"),
        ({"split": "train"}, "needs the key `hub`"),
    ],
)
def test_missing_things(tmp_path, spec, message):
    write(tmp_path, {"train.csv": "", "empty/.keep": ""})
    with pytest.raises(InputError, match=message):
        locate(spec, tmp_path)


def test_options_have_one_spelling():
    assert {ReadOptions(quoting=q).quoting for q in ("csv", True, 0, "minimal", "csv.QUOTE_MINIMAL")} == {"csv"}
    assert {ReadOptions(quoting=q).quoting for q in ("none", False, 3, "QUOTE_NONE")} == {"none"}
    for key, value in {"format": "cvs", "quoting": "some", "delimiter": "", "encoding": "utf-9"}.items():
        with pytest.raises(InputError, match=f"`{key}` cannot be"):
            ReadOptions(**{key: value})


def test_the_fingerprint_follows_contents_classes_and_options_only(tmp_path):
    write(tmp_path / "d", {"neg/1.txt": "a", "pos/2.txt": "b"})
    source = locate("d", tmp_path)
    assert pickle.loads(pickle.dumps(source)) == source
    shutil.copytree(tmp_path / "d", tmp_path / "e")
    os.utime(tmp_path / "e/neg/1.txt", (0, 0))
    assert locate("e", tmp_path).fingerprint() == source.fingerprint()
    seen = {source.fingerprint(), locate("d", tmp_path, ReadOptions(encoding="cp1252")).fingerprint()}
    (tmp_path / "e/pos").rename(tmp_path / "e/positive")
    write(tmp_path / "d", {"neg/1.txt": "c"})
    assert len(seen | {locate(name, tmp_path).fingerprint() for name in "de"}) == 4


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({"quoting": 3}, "9ed4f7364cd61d4c6ab940a8ba8373026ac8b55a9daf0109dd1c9b5b1ad98089"),
        ({"group": "id"}, "e6ddd5e4c18626dda48f833f736b50ab3a7c4093ecfe2296c59268746cfc48bd"),
    ],
)
def test_the_fingerprint_is_the_one_that_runs_of_release_2_hold(tmp_path, options, recorded):
    (tmp_path / "a.csv").write_bytes(b"text\na\n")
    assert locate("a.csv", tmp_path, ReadOptions(**options)).fingerprint() == recorded


def test_a_sampled_fingerprint_sees_the_size_and_both_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SAMPLE_BYTES", 2)

    def sampled(content):
        write(tmp_path, {"a.txt": content})
        return locate("a.txt", tmp_path).fingerprint(sampled=True)

    assert sampled("aa-bb") == sampled("aa+bb")
    assert len({sampled(content) for content in ("aa-bb", "ax-bb", "aa-xb", "aa--bb")}) == 4


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_repository(tmp_path, monkeypatch, capfd, streaming):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    lines = '{"text": "in Rome", "label": 1, "tags": [0, 1]}\n{"text": "hm", "label": -1, "tags": [-1]}\n'
    write(tmp_path / "set", {"README.md": CARD, "train.jsonl": lines})
    spec = {"hub": "set", "name": "tiny", "split": "train"}
    source = pickle.loads(pickle.dumps(locate(spec, tmp_path, streaming=streaming)))
    assert values(source, CLASSES) == [("in Rome", "good"), ("hm", None)]
    assert values(source, TAGGING) == [(["in", "Rome"], ["O", "B-LOC"]), (["hm"], None)]
    assert capfd.readouterr() == ("", "")

    before = source.fingerprint()
    write(tmp_path / "set", {"train.jsonl": lines.replace("hm", "oh")})
    changed = locate(spec, tmp_path, streaming=streaming)
    assert changed.fingerprint() != before
    assert values(changed)[1] == ("oh",)
    for key, message in {"split": "no split 'other'", "name": "'other' not found"}.items():
        with pytest.raises(InputError, match=message):
            locate(spec | {key: "other"}, tmp_path)


def test_offline_a_pinned_revision_is_that_one_or_is_refused(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    cached, other = "a" * 40, "b" * 40
    write(tmp_path / "set", {"train.jsonl": '{"text": "in Rome"}\n'})
    builder = datasets.load_dataset_builder(str(tmp_path / "set"))
    builder.download_and_prepare(str(tmp_path / "cache" / "some___set" / "default" / "0.0.0" / cached))
    repository = tmp_path / "hub" / "datasets--some--set"
    write(repository / "refs", {"v1": other, "v2": cached})
    for commit in (cached, other):
        write(repository / "snapshots" / commit, {"README.md": "A set."})
    spec = {"hub": "some/set", "split": "train"}
    for revision in (cached, cached[:8], "v2"):
        assert values(locate(spec | {"revision": revision}, tmp_path)) == [("in Rome",)]
    for revision in (other, "v1", "v3"):
        with pytest.raises(InputError, match=f"wanted at the revision {revision}.* cache is at {cached}"):
            locate(spec | {"revision": revision}, tmp_path)
