"""A finished rank exits with 0. A gloo thread that is still busy when Python shuts down would abort it."""

import subprocess
import sys

import pytest

from tests.support.commands import LIMIT_S

RANK = """
import atexit, os, sys, time

def threads():
    return set(os.listdir("/proc/self/task"))

@atexit.register  # the first handler to be registered runs last
def report():
    deadline = time.monotonic() + 10  # Linux may list a thread for a moment after it was joined
    while started & threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    print(len(started & threads()), "left")

import torch.distributed as dist
from lockstep.distributed.ranks import Ranks

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
dist.barrier()
others = threads()
ranks = Ranks(dist.get_rank(), 2)
assert ranks.all_gather(ranks.rank) == [0, 1]
started = threads() - others
assert started
ranks.all_reduce_max(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", ""], ids=["the command", "a user's script"])
def test_the_threads_of_the_last_collective_end_before_python_does(tmp_path, ending):
    command = [sys.executable, "-c", RANK + ending, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(2)]
    for rank in ranks:
        assert rank.communicate(timeout=LIMIT_S)[0].splitlines()[-1] == "0 left"
        assert rank.returncode == 0
