"""Each kernel compiles for real GPUs, with the arguments that a run gives it."""

import subprocess
import sys

import pytest

from tests.support.commands import ROOT

pytestmark = pytest.mark.kernels

WITH_DROPOUT = ["attend", "query_gradient", "key_value_gradient", "add_norm", "add_norm_gradient"]
KERNELS = [*WITH_DROPOUT, *(f"{name}, no mask" for name in WITH_DROPOUT)]
KERNELS += ["bias_gradient", "bias_gradient, no before_gelu", "update"]
SHARED_BYTES = 99 * 1024  # of the Ampere GPUs that have the least


def test_for_ampere_and_hopper_with_no_atomic_sum_and_within_their_memory():
    command = [sys.executable, "-m", "benchmarks.compile_kernels", "--capabilities", "80", "90"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("| sm_")]
    assert sorted(row[:2] for row in rows) == sorted([gpu, name] for gpu in ("sm_80", "sm_90") for name in KERNELS)
    for *_, spilled, shared, atomic in rows:
        assert int(spilled) <= 256 and int(shared) <= SHARED_BYTES and atomic == "no", result.stdout
