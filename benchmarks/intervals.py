"""How often the 95% intervals cover the truth, on simulated sets whose true score is known.

python -m benchmarks.intervals --sets 500
"""

import argparse

from tests.addons.analysis.simulation import SCORES, SHAPES, coverage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sets", type=int, default=500)
    sets = parser.parse_args().sets
    print("| Set |", *(f"{name} |" for name in SCORES))
    print("| --- |", *("---: |" for _ in SCORES))
    for shape in SHAPES:
        print(f"| {shape} |", *(f"{coverage(shape, name, sets):.1%} |" for name in SCORES), flush=True)


if __name__ == "__main__":
    main()
