"""Send SIGKILL, SIGTERM and SIGUSR1 at random moments to a busy run, and check that nothing is lost.

  python -m benchmarks.signals

Each goes to the launcher, to one rank or to the whole process group. The run has 2 ranks with a worker
each, dropout on, and a checkpoint every 2 steps so that many signals land in a save.
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import corpus, encoders
from tests.support.commands import Commands, gap, wait_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=50)
    count, rng = parser.parse_args().signals, random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        encoders.build("bert", home / "bert")
        corpus.write(home)
        lockstep, folder = Commands(home), home / "broken"
        options = [lockstep.tasks("colour", "places", "flow"), "trainer.devices=2", "data.num_workers=1"]
        options += [f"trainer.max_steps={20 * count}", "trainer.val_check_interval=10", "checkpoint.every_n_steps=2"]
        sent, delays = Counter(), []
        for _ in range(count):
            run = lockstep.start_training(*options, run_dir=folder)
            # The launcher, two ranks and their workers: training is under way.
            wait_for(lambda run=run: len(run.processes()) >= 5 or run.poll() is not None, "training")
            time.sleep(rng.uniform(0, 0.6))
            assert run.poll() is None, f"the run ended before its signal:\n{run.output}"
            number = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1])
            target = rng.choice([run.pid, -run.pid, rng.choice(psutil.Process(run.pid).children()).pid])
            start = time.monotonic()
            with suppress(ProcessLookupError):
                os.kill(target, number)
            run.finish(ok=False).assert_nothing_is_left()
            delays.append(time.monotonic() - start)
            assert number == signal.SIGKILL or (run.code == 128 + number and "saved step" in run.output), run.output
            sent[number.name] += 1
        difference = gap(lockstep.train(*options, run_dir=folder).weights, lockstep.train(*options).weights)
    print(
        f"{dict(sent)}: none hung. Gone after {statistics.median(delays):.1f} s (median), {max(delays):.1f} s at most."
    )
    print(f"Largest difference from the unbroken run's weights: {difference}")
    assert difference == 0


if __name__ == "__main__":
    main()
