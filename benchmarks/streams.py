"""How often a stream's rows are tokenised, on 4 ranks with 2 workers each.

python -m benchmarks.streams
"""

import os
import random
import tempfile
from pathlib import Path

from benchmarks.measuring import TRAIN, measure
from lockstep.tasks.classification import Classification
from tests.support import corpus, encoders

ROWS, BATCH = 12_800, 128


class Counted(Classification):
    """Appends a byte to a file for each row that any process tokenises."""

    def encode(self, docs):
        with Path(os.environ["TALLY"]).open("ab") as file:
            file.write(bytes(len(docs)))
        return super().encode(docs)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)
        file = corpus.write_rows(folder / "rows.jsonl", [corpus.classification(rng, row) for row in range(ROWS)])
        task = {"kind": "benchmarks.streams.Counted", "train": str(file), "streaming": True, "shuffle_buffer": 1000}
        command = [
            *TRAIN,
            f"task={corpus.write_tasks(folder / 'tasks.yaml', {'stream': task})}",
            f"run_dir={folder}/run",
        ]
        command += [f"model.encoder={encoders.build('bert', folder / 'bert')}", f"data.cache_dir={folder}/cache"]
        command += ["trainer.devices=4", "data.num_workers=2", f"data.batch_size={BATCH}", "trainer.max_epochs=1"]
        measure(command, TALLY=str(folder / "tally"))
        print(f"One pass over {ROWS:,} rows tokenised each {(folder / 'tally').stat().st_size / ROWS:.2f} times.")


if __name__ == "__main__":
    main()
