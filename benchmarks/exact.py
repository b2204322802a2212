"""What `exact=4` costs one process, which has all the cores.

  python -m benchmarks.exact --glue glue_data

It times the work of `benchmarks.speed`, with and without `exact`, in turns.
"""

import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.speed import Work, arguments, report


def main() -> None:
    options, results = arguments(__doc__), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        work = Work(options, options.batch_size, Path(folder))
        for _ in range(options.repeats):
            for name, pieces in (("Lockstep", "null"), ("Lockstep, exact=4", "4")):
                results[name].append(work.lockstep(1, f"exact={pieces}"))
    report(results, options.chart)


if __name__ == "__main__":
    main()
