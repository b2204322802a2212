import subprocess

import pytest

from tests.support.commands import ROOT


@pytest.mark.shellcheck
def test_the_files_pass_shellcheck():
    files = [*(ROOT / "slurm").iterdir(), *(ROOT / "scripts").iterdir(), ROOT / ".ci" / "run"]
    result = subprocess.run(["shellcheck", *files], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
