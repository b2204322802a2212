"""A secret reaches the object that it is for, and no file and no terminal."""

import os
import zipfile
from unittest import mock

import pytest
import yaml
from hydra.core.config_store import ConfigStore
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from lockstep import Feature, MultiTaskDataModule, credentials
from lockstep.config.arguments import parse
from lockstep.config.checking import checked, settings_of
from lockstep.config.composing import composed
from lockstep.errors import InputError
from lockstep.settings import Settings
from tests.support.plugins import PROBE

MARK = "sesame"  # in every secret
ADDRESS = f"postgresql://me:{MARK}1@localhost/runs"


class Service(CSVLogger):
    def __init__(self, save_dir, address, api_key):
        assert address == ADDRESS and api_key.startswith(MARK)
        super().__init__(save_dir, "service", "")


class Notifier(Callback):
    def __init__(self, login):
        assert login == {"user": "me", "password": f"{MARK} 3"}


class Uploader(Feature):
    def __init__(self, pass_phrase):
        assert pass_phrase.startswith(MARK)
        self.pass_phrase = pass_phrase


@pytest.fixture(autouse=True)
def restored_environment():
    with mock.patch.dict(os.environ):
        yield


def with_secrets(folder):
    """One from the environment, one in a file, one typed in a mapping, and one that only its variable gives away."""
    (folder / "conf/logger").mkdir(parents=True)
    (folder / "conf/logger/service.yaml").write_text(
        f"# @package _global_\nloggers:\n  service:\n    _target_: {__name__}.Service\n"
        f"    address: ${{oc.env:MLFLOW_TRACKING_URI}}\n    api_key: {MARK}2\n"
    )
    words = ["--config-dir", folder / "conf", "logger=service", f"callbacks.n._target_={__name__}.Notifier"]
    words += [f"callbacks.n.login={{user: me, password: '{MARK} 3'}}", f"features.u._target_={__name__}.Uploader"]
    return [*words, "features.u.pass_phrase=${oc.env:UPLOAD_TOKEN}", "trainer.max_steps=3"]


ENVIRONMENT = {"MLFLOW_TRACKING_URI": ADDRESS, "UPLOAD_TOKEN": f"{MARK}44"}


def files_with_a_secret(folder):
    def contents(file):
        yield file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from map(archive.read, archive.namelist())

    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file for file in files if any(MARK.encode() in content for content in contents(file))]


def test_no_secret_is_written_or_printed_and_a_run_resumes_with_new_ones(lockstep, tmp_path):
    words = (lockstep.tasks("pair"), PROBE, *with_secrets(tmp_path))
    stopped = lockstep.train(*words, ok=False, PROBE="SIGTERM 1 0", **ENVIRONMENT)
    assert stopped.code == 143 and not files_with_a_secret(stopped.dir)
    words += (f"loggers.service.api_key={MARK}5", "trainer.devices=2")
    done = lockstep.train(*words, run_dir=stopped.dir, **ENVIRONMENT | {"UPLOAD_TOKEN": f"{MARK}66"})
    assert "Resuming after step 2" in done.output and not files_with_a_secret(done.dir)
    assert "data.batch_size: 7" in (done.dir / "service/hparams.yaml").read_text()

    printed = lockstep.train(*words, "--cfg", "job", "--resolve", **ENVIRONMENT)
    assert "postgresql://me:***@localhost/runs" in printed.output
    again = lockstep.run("train", "-cd", done.dir, "-cn", "config", run_dir=tmp_path / "again", ok=False)
    assert "pass_phrase is a secret, which was not saved. Give it again, or set LOCKSTEP_SECRET_" in again.output
    assert MARK not in stopped.output + done.output + printed.output


@pytest.mark.addon("sweeps", "export")
@pytest.mark.wandb
def test_no_secret_is_in_a_sweep_in_a_tracker_or_in_an_export(lockstep, tmp_path):
    words = (lockstep.tasks("pair"), *with_secrets(tmp_path), "logger=[service,wandb]", "loggers.wandb.offline=true")
    sweep = lockstep.train("-m", *words, "seed=range(1)", WANDB_ERROR_REPORTING="false", **ENVIRONMENT)
    export = lockstep.run("export", f"output={sweep.dir / 'exported'}", run_dir=sweep.dir / "0")
    assert (sweep.dir / "multirun.yaml").exists() and list(sweep.dir.glob("0/wandb/*/*.wandb"))
    assert not files_with_a_secret(sweep.dir) and MARK not in sweep.output + export.output


@pytest.mark.parametrize(
    "address",
    [
        f"https://me:{MARK}@localhost:5000/a",
        f"redis://:{MARK}@localhost",
        f"mysql+pymysql://me:{MARK}/{MARK}@{MARK}@localhost/db",
        f"https://{MARK}@localhost",
        f"/data/https:/me:{MARK}@localhost/train.csv does not exist.",
        f"postgresql://localhost/db?user=me&password={MARK}&a=b",
        f"https://localhost/a?sv=1&sig={MARK}",
    ],
)
def test_the_secret_of_an_address_is_masked(address):
    assert MARK not in credentials.masked(address) and "localhost" in credentials.masked(address)
    assert credentials.revealed("a", hidden := credentials.concealed("a", address)) == address and MARK not in hidden


def test_a_task_file_and_a_feature_under_ones_own_trainer_leave_no_secret(lockstep, home, tmp_path):
    content = yaml.safe_load((home / "pair.yaml").read_text()) | {"loggers": {"a": {"token": MARK}}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(content))
    settings = lockstep.settings(f"task={tmp_path / 'own.yaml'}")
    assert credentials.revealed("", settings.loggers) == {"a": {"token": MARK}}
    parse([f"task={tmp_path / 'own.yaml'}"], "train").overrides()
    assert MARK not in repr(ConfigStore.instance().repo["task"])  # which submitit saves

    os.environ.update(ENVIRONMENT)
    features = [Uploader(ENVIRONMENT["UPLOAD_TOKEN"])]
    data = MultiTaskDataModule(settings.tasks, home / "bert", features=features, cache_dir=home / "cache")
    assert "pass_phrase" in str(data.settings) and MARK not in str(data.settings)


def test_what_only_looks_like_a_secret_stays():
    os.environ["POSTGRES_PASSWORD"] = "password"
    plain = {"mask_token": "[MASK]", "max_token": 5, "sort_key": "a", "a": "http://localhost:5000/@me", "b": "hf://a@b"}
    task = {"kind": "classification", "train": "a.csv", "labels": ["reset_password"], "options": {"token": "[X]"}}
    assert settings_of({"password": task}, callbacks={"own": plain}).callbacks["own"] == plain
    by_key = settings_of({"a": task | {"split_by": "user_id2"}}, callbacks={"own": {"key": "user_id2"}})
    assert credentials.revealed("", by_key.callbacks["own"]) == {"key": by_key.tasks["a"].split_by}
    assert parse([f"text=See {ADDRESS}"], "predict").value("text") == f"See {ADDRESS}"


@pytest.mark.parametrize(
    "word",
    [
        f"tasks.pair.options.api_key={MARK}",
        f"tasks.pair.train={ADDRESS}",
        f"hydra.job.env_set.HF_TOKEN={MARK}",
        f"loggers.a.token={MARK},{MARK}",
    ],
)
def test_a_secret_that_cannot_be_concealed_is_refused(lockstep, word):
    with pytest.raises(InputError, match=rf"^{word.partition('=')[0]}\b.* (password|secret)") as refusal:
        words = parse([lockstep.tasks("pair"), word], "train")
        with composed(words) as config:
            checked(config, config.hydra, Settings)
    assert MARK not in str(refusal.value)
