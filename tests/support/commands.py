"""Run the real commands in real processes. Most are forked from one that has done the slow imports."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
LIMIT_S = 400
EXACT = ("trainer.precision=64-true", "model.dropout=0", "checkpoint.select=last")
STARTUP = Path(__file__).with_name("startup")

os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(ROOT), str(STARTUP)])
os.environ["OMP_NUM_THREADS"] = "1"
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.support.preload"])


def _command(argv):
    from lockstep.commands.cli import main

    main(argv)


def _in_own_session(function, arguments, cwd, environment, log):
    import tests.support.preload  # noqa: F401 (the server has done it, but hides an ImportError)

    os.setsid()
    os.chdir(cwd)
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    function(*arguments)


def wait_for(condition, what):
    deadline = time.monotonic() + LIMIT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Run:
    """A command that has started, and its folder."""

    def __init__(self, pid, poll, log, folder):
        self.pid, self.poll, self.log, self.dir = pid, poll, log, folder
        self.code = None

    def finish(self, ok=True):
        """Wait for the end. `ok` says whether it must succeed or fail, and None allows both."""
        try:
            wait_for(lambda: self.poll() is not None, "the command to end")
        except AssertionError:
            for process in self.processes():
                process.kill()
            raise AssertionError(f"the command hung:\n{self.output}") from None
        self.code = self.poll()
        assert ok in (None, self.code == 0), f"exit code {self.code}:\n{self.output}"
        return self

    def processes(self):
        """All that is alive of the command's session."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def assert_nothing_is_left(self):
        _, alive = psutil.wait_procs(self.processes(), timeout=3)
        assert not alive or not self.processes()

    @property
    def output(self):
        return self.log.read_text()

    @property
    def weights(self):
        return load_file(self.dir / "model" / "model.safetensors")

    @property
    def metrics(self):
        return json.loads((self.dir / "metrics.json").read_text())

    @property
    def audit(self):
        return json.loads((self.dir / "audit.json").read_text())


def gap(first, second):
    """The largest difference between two sets of weights."""
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


class Commands:
    def __init__(self, home):
        self.home = home
        self.environment = {"LOCKSTEP_CACHE": str(home / "cache")}
        self.defaults = [f"task={home / 'all.yaml'}", f"model.encoder={home / 'bert'}", "data.batch_size=7"]
        self.defaults += ["trainer.accelerator=cpu", "trainer.check_val_every_n_epoch=null", "optim.lr=1e-3"]
        self.defaults += ["trainer.max_epochs=5"]  # these small files would get more
        self.defaults += ["model.dropout=null"]  # so that the guarantees are tested with every kind of dropout

    def new_folder(self):
        return self.home / f"run-{uuid.uuid4().hex[:8]}"

    def call(self, function, *arguments, run_dir=None, cwd=None, **environment):
        """Start `function(*arguments)` in a forked process."""
        log = self._new_log()
        place = (cwd or self.home, self._environment(environment), log)
        child = SERVER.Process(target=_in_own_session, args=(function, arguments, *place))
        child.start()
        return Run(child.pid, lambda: child.exitcode, log, run_dir)

    def _environment(self, more):
        return self.environment | {key: str(value) for key, value in more.items()}

    def _new_log(self):
        with tempfile.NamedTemporaryFile(dir=self.home, suffix=".log", delete=False) as file:
            return Path(file.name)

    def start(self, *argv, run_dir=None, launcher=None, cwd=None, **environment):
        """`launcher`, such as `["-m"]`, goes between a new interpreter and `src.<command>`. That costs seconds."""
        argv = [str(word) for word in argv]
        if run_dir:
            argv.append(f"run_dir={run_dir}")
        if launcher is None:
            return self.call(_command, argv, run_dir=run_dir, cwd=cwd, **environment)
        log = self._new_log()
        with log.open("a") as output:
            process = subprocess.Popen(
                [sys.executable, *launcher, f"src.{argv[0]}", *argv[1:]],
                cwd=ROOT,
                env=os.environ | self._environment(environment),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        return Run(process.pid, process.poll, log, run_dir)

    def run(self, *argv, ok=True, **options):
        return self.start(*argv, **options).finish(ok)

    def start_training(self, *overrides, run_dir=None, **options):
        return self.start("train", *self.defaults, *overrides, run_dir=run_dir or self.new_folder(), **options)

    def train(self, *overrides, ok=True, **options):
        return self.start_training(*overrides, **options).finish(ok)

    def tasks(self, *names):
        return f"task=[{','.join(str(self.home / f'{name}.yaml') for name in names)}]"

    def settings(self, *overrides):
        from lockstep.config.arguments import parse
        from lockstep.config.checking import settings_from
        from lockstep.settings import Settings

        words = [*self.defaults, f"data.cache_dir={self.home / 'cache'}", *map(str, overrides)]
        return settings_from(parse(words, "train", ""), Settings)

    def job(self, *overrides):
        """The parts of a run, built in this process."""
        from lockstep.training import build

        return build(self.settings(*overrides))
