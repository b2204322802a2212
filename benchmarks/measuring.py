"""Run a command, and measure its time and memory from outside."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, "-m", "src.train"]


class Cost(NamedTuple):
    seconds: float
    peak_mb: float  # resident memory of the largest process


def measure(command: list[str], **environment: str) -> Cost:
    start, peak = time.perf_counter(), 0
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths} | environment
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, *(each.memory_info().rss for each in [process, *process.children(True)]))
            time.sleep(0.25)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()[-3000:]}")
    return Cost(time.perf_counter() - start, peak / 2**20)
