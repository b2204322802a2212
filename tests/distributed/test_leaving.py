"""A finished rank exits with 0. A gloo thread that is still busy when Python shuts down would abort it."""

import subprocess
import sys

import pytest

from tests.support.commands import LIMIT_S

RANK = """
import atexit, os, sys
from pathlib import Path

def gloo_threads():
    return {task.name for task in Path("/proc/self/task").iterdir() if "gloo_runloop" in (task / "comm").read_text()}

# The first handler to be registered runs last.
atexit.register(lambda: os.write(1, f"{len(started & gloo_threads())} of {len(started)} left\\n".encode()))

import torch.distributed as dist
from lockstep.distributed.ranks import Ranks

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
dist.barrier()
others = gloo_threads()
ranks = Ranks(dist.get_rank(), 2)
assert ranks.all_gather(ranks.rank) == [0, 1]
started = gloo_threads() - others
ranks.all_reduce_max(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", ""], ids=["the command", "a user's script"])
def test_the_threads_of_the_last_collective_end_before_python_does(tmp_path, ending):
    command = [sys.executable, "-c", RANK + ending, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(2)]
    for rank in ranks:
        assert rank.communicate(timeout=LIMIT_S)[0].endswith("0 of 2 left\n")
        assert rank.returncode == 0
