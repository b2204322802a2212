"""Neither Windows nor a Mac has run Lockstep. These tests take away what Windows lacks, and pretend that MPS exists."""

import subprocess
import sys

import pytest
import torch

from lockstep.distributed.placement import find_layout
from lockstep.errors import InputError
from tests.support.commands import LIMIT_S

AS_ON_WINDOWS = """
import faulthandler, os, select, signal, sys
import lightning, torch.utils.data, transformers.modeling_utils  # they choose their own branches by the platform
for name in ("SIGUSR1", "SIGUSR2", "SIGURG", "SIGALRM", "SIGKILL", "SIGPIPE", "pthread_kill", "sigwaitinfo"):
    delattr(signal, name)
del faulthandler.register, select.poll, os.sched_getaffinity
from lockstep.commands.cli import main
from lockstep.distributed import signals
signals.sys = type("sys", (), {"platform": "win32"})
main(sys.argv[1:])
"""


def test_the_command_trains_without_the_signals_that_windows_lacks(lockstep, tmp_path):
    words = ["train", *lockstep.defaults, lockstep.tasks("pair"), "trainer.max_steps=2", f"run_dir={tmp_path / 'run'}"]
    command = [sys.executable, "-c", AS_ON_WINDOWS, *words, f"data.cache_dir={tmp_path / 'cache'}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S)
    assert result.returncode == 0 and (tmp_path / "run" / "metrics.json").exists(), result.stderr[-2000:]


def test_mps_is_used_only_when_asked_for_and_refuses_what_it_lacks(lockstep, monkeypatch):
    def layout(*overrides):
        return find_layout(lockstep.settings("trainer.accelerator=mps", *overrides), visible_gpus=0)

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="mps needs a Mac"):
        layout()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (layout().device, layout().accelerator, layout("trainer.accelerator=auto").device) == ("mps", "mps", "cpu")
    for override in ("trainer.devices=2", "trainer.precision=64", "strategy=deepspeed", "exact=2", "trainer.tf32=true"):
        with pytest.raises(InputError, match=override.partition("=")[0]):
            layout(override)
