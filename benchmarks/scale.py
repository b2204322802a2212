"""Time and memory against the number of rows, with an empty cache and with a filled one.

  python -m benchmarks.scale

Each run reads a generated CSV of 12-word rows and trains 20 steps on 2 ranks with a tiny random encoder.
"""

import argparse
import random
import tempfile
from pathlib import Path

from benchmarks.measuring import TRAIN, measure
from tests.support import corpus, encoders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    rng = random.Random(0)
    print("| Rows | First run | Peak memory of a rank | Second run | Peak memory of a rank |\n|" + " ---: |" * 5)
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with (folder / "rows.csv").open("w") as file:
                file.write("text,label\n")
                file.writelines(f"{' '.join(rng.choices(corpus.WORDS, k=12))},{row % 7}\n" for row in range(rows))
            tasks = corpus.write_tasks(folder / "t.yaml", {"big": {"kind": "classification", "train": file.name}})
            command = [*TRAIN, f"task={tasks}", f"model.encoder={encoders.build('bert', folder / 'bert')}"]
            command += [f"data.cache_dir={folder}/cache", "trainer.devices=2", "trainer.max_steps=20"]
            costs = [measure([*command, f"run_dir={folder}/{run}"]) for run in ("first", "second")]
        print(
            f"| {rows:,} | " + " | ".join(f"{cost.seconds:.0f} s | {cost.peak_mb:.0f} MB" for cost in costs) + " |",
            flush=True,
        )


if __name__ == "__main__":
    main()
