"""Damaged files, files that a kill left, and a closed pipe."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

import lockstep as package
from lockstep.data.cache import Cache
from lockstep.data.in_memory import as_file
from lockstep.errors import InputError
from lockstep.storage.checkpoints import LAST, load_checkpoint
from lockstep.storage.saved_model import load_network
from tests.support import commands
from tests.support.commands import gap
from tests.support.own_trainer import data_of, trainer_of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def options(lockstep):
    return lockstep.tasks("colour"), "trainer.max_steps=2"


@pytest.fixture(scope="module")
def original(lockstep, options):
    return lockstep.train(*options)


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original.dir, tmp_path / "run")


def flip(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def test_one_wrong_bit_in_any_part_of_a_checkpoint_is_noticed(run):
    file = run / LAST
    with zipfile.ZipFile(file) as archive:
        parts = {content for content in map(archive.read, archive.namelist()) if len(set(content)) > 40}
    whole = file.read_bytes()
    assert len(parts) > 3 * 10  # weights and both moments
    for part in parts:
        flip(file, whole.index(part) + len(part) // 2)
        with pytest.raises(InputError, match=r"last\.ckpt: it is damaged"):
            load_checkpoint(file)
        file.write_bytes(whole)
    assert load_checkpoint(file)["global_step"] == 2


def test_a_checkpoint_that_was_saved_without_checksums_opens(run):
    content = load_checkpoint(run / LAST)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(content, run / "plain.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert gap(load_checkpoint(run / "plain.ckpt")["state_dict"], content["state_dict"]) == 0


@pytest.mark.parametrize("damage", [cut, lambda file: flip(file, file.read_bytes().index(b"hidden_size"))])
def test_a_trainer_of_ones_own_notices_a_damaged_checkpoint(home, tmp_path, damage):
    data, file = data_of(home, "colour"), tmp_path / "own.ckpt"
    trainer = trainer_of(tmp_path, max_epochs=1)
    trainer.fit(package.MultiTaskModule(data), datamodule=data)
    trainer.save_checkpoint(file)
    damage(file)
    with pytest.raises(InputError, match="it is damaged"):
        trainer_of(tmp_path, max_epochs=2).fit(package.MultiTaskModule(data), datamodule=data, ckpt_path=file)
    with pytest.raises(InputError, match="it is damaged"):
        package.MultiTaskModule.load_from_checkpoint(file)


def test_damaged_weights_neither_load_nor_train_on(lockstep, options, run):
    flip(run / "model" / "model.safetensors", -100)
    for use in (load_network, lambda run: lockstep.job(*options, f"init_from={run}")):
        with pytest.raises(InputError, match=r"model\.safetensors is damaged: its weights do not match"):
            use(run)
    (run / "metrics.json").unlink()
    assert "model.safetensors is damaged" in lockstep.train(*options, run_dir=run, ok=False).output


def test_weights_without_a_checksum_open(original, run):
    file = run / "model" / "model.safetensors"
    save_file(load_file(original.dir / "model" / file.name), file, {"format": "pt", "lockstep": '{"step": 2}'})
    assert gap(load_network(run).state_dict(), load_network(original.dir).state_dict()) == 0


@pytest.mark.parametrize(
    "name", ["tasks.json", "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
@pytest.mark.parametrize(
    "damage", [cut, lambda file: file.write_bytes(b""), lambda file: file.write_bytes(b"\xff" * 9)]
)
def test_a_damaged_file_of_a_model_is_named(run, name, damage):
    damage(run / "model" / name)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load_network(run)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.pop("tasks"),
        lambda manifest: manifest["tasks"]["colour"].pop("survey"),
        lambda manifest: manifest["tasks"]["colour"]["survey"].update(rowz=1),
        lambda manifest: manifest["tasks"]["colour"]["spec"].update(batch_size="x"),
        lambda manifest: manifest["tasks"]["colour"]["survey"]["counts"].update(pink=1),
    ],
)
def test_a_manifest_that_does_not_fit_is_named(run, change):
    manifest = json.loads((file := run / "model" / "tasks.json").read_text())
    change(manifest)
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"tasks\.json"):
        load_network(run)


def test_damaged_records_of_a_run_are_named(run):
    cut(run / "metrics.json")
    with pytest.raises(InputError, match=r"metrics\.json is damaged"):
        _ = package.Run(run).metrics


@pytest.mark.addon("saved_runs")
def test_a_damaged_configuration_is_named(run):
    from lockstep.addons.saved_runs.recorded import recorded_settings

    (run / "config.yaml").write_text("data: {root: 'a")
    with pytest.raises(InputError, match=r"config\.yaml is damaged"):
        recorded_settings(run / "model")


def test_the_next_run_removes_what_a_kill_left_and_writes_lost_scores_again(lockstep, options, original, run):
    whole = {file.relative_to(run) for file in run.rglob("*") if "tfevents" not in file.name}
    (run / "metrics.json").unlink()
    for name in ("checkpoints/.step-000000001.ckpt.partial", "model/.model.safetensors.partial", "model/.tmpa1B2c3"):
        (run / name).touch()
    (others := run / ".labels.jsonl.partial").touch()  # `predict` may be writing it now
    assert lockstep.train(*options, run_dir=run).metrics == original.metrics
    others.unlink()
    assert {file.relative_to(run) for file in run.rglob("*") if "tfevents" not in file.name} == whole


def test_the_cache_drops_partial_files_that_no_job_is_writing(tmp_path):
    (tmp_path / "tables").mkdir()
    dead, table = tmp_path / f".{'a' * 32}.arrow.partial", tmp_path / "tables" / f".{'b' * 32}.jsonl.partial"
    live, foreign = tmp_path / f".{'c' * 32}.npz.partial", tmp_path / ".notes.txt.partial"
    for file in (dead, table, live, foreign):
        file.touch()
    with FileLock(tmp_path / f"{'c' * 32}.lock"):
        Cache(tmp_path)
    assert set(tmp_path.rglob("*.partial")) == {live, foreign}


def test_a_damaged_table_in_the_cache_is_written_again(tmp_path):
    rows = [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]
    file = tmp_path / as_file(rows, "rows", tmp_path)
    cut(file)
    assert as_file(rows, "rows", tmp_path) == str(file)
    assert [json.loads(line) for line in file.read_text().splitlines()] == rows


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"]])
def test_help_into_a_closed_pipe_is_quiet(words):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "lockstep", *words], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b"" and done.returncode in (0, 141)


@pytest.mark.addon("predict")
@pytest.mark.parametrize("devices", [1, 2])
def test_predictions_into_a_closed_pipe_are_quiet(original, tmp_path, devices):
    (tmp_path / "in.txt").write_text("red\n" * 2000)
    words = ["predict", f"run_dir={original.dir}", f"input={tmp_path / 'in.txt'}", f"trainer.devices={devices}"]
    child = commands.SERVER.Process(target=into_closed_pipe, args=(words, tmp_path / "errors"))
    child.start()
    child.join(commands.LIMIT_S)
    assert (child.exitcode, (tmp_path / "errors").read_text()) == (141, "")


def into_closed_pipe(words, errors):
    from lockstep.commands.cli import main

    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    main(words)
