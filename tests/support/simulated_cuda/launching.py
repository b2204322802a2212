"""Run commands on the simulated device, in a process of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.commands import LIMIT_S, ROOT


def build_guard(folder):
    """Compile the library that makes torch accept the device type "cuda"."""
    import torch

    home, source, library = Path(torch.__file__).parent, Path(__file__).with_name("guard.cpp"), folder / "guard.so"
    links = [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home / 'lib'}"]
    subprocess.run(
        ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home / 'include'}", source, *links, "-o", library], check=True
    )
    return library


def start(guard, commands, **environment):
    """Start one process that runs `commands` in turn. Each is the words after `lockstep`, and any `$NAME=value`."""
    command = [sys.executable, "-m", __package__, str(guard), json.dumps(commands, default=str)]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"} | {key: str(value) for key, value in environment.items()}
    return subprocess.Popen(
        command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    """Each command's `code`, its `output`, and the `operators` that it ran on the device."""
    try:
        output = process.communicate(timeout=3 * LIMIT_S)[0]  # one process runs many commands
    finally:
        process.kill()
    assert process.returncode == 0, output[-4000:]
    parts = output.split("\x1e")
    return [json.loads(facts) | {"output": text} for text, facts in zip(parts[::2], parts[1::2], strict=False)]
