"""How long a short request waits for `lockstep serve`, alone and beside a request of 900,000 characters.

  python -m benchmarks.serving --run outputs/first

It sends one short request after another until the long one is answered, so they meet every stage of its work. Each
task that takes a single text answers both. OMP_NUM_THREADS sets the server's threads.
"""

import argparse
import json
import os
import random
import re
import statistics
import string
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.measuring import ROOT

SHORT = "Ada asked when the parcel for Turin would arrive."
PAUSE_S = 0.05  # between short requests


def long_text(characters: int) -> str:
    """Common words, with a made-up one in each sentence, so that no cache of words holds them all."""
    rng, sentences = random.Random(0), []
    for _ in range(characters // len(SHORT) + 1):
        sentences.append(SHORT.replace("parcel", "".join(rng.choices(string.ascii_lowercase, k=6))))
    return " ".join(sentences)[:characters]


def seconds(port: int, text: str) -> float:
    start = time.perf_counter()
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/predict", json.dumps({"inputs": [text]}))
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        sys.exit(f"The server answered {response.status}: {content[:300]!r}")
    return time.perf_counter() - start


def measure(port: int, characters: int) -> None:
    seconds(port, SHORT)
    waits: dict[str, list[float]] = {"alone": [seconds(port, SHORT) for _ in range(20)], "beside the long one": []}
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(seconds, port, long_text(characters))
        while not long.done():
            waits["beside the long one"].append(seconds(port, SHORT))
            time.sleep(PAUSE_S)
    print(f"{characters:,} characters took {long.result():.1f} s\n")
    print("| A short request | Requests | Median | Longest |\n| --- | --- | --- | --- |")
    for name, each in waits.items():
        print(f"| {name} | {len(each)} | {statistics.median(each) * 1000:.0f} ms | {max(each) * 1000:.0f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", type=Path, required=True, help="a run, a model or an ONNX export")
    parser.add_argument("--characters", type=int, default=900_000)
    options = parser.parse_args()
    command = [sys.executable, "-m", "src.serve", f"run_dir={options.run.absolute()}", "port=0", "request_log=false"]
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            started = next((line for line in server.stdout or () if line.startswith("Serving")), "")
            if not (port := re.search(r":(\d+)$", started)):
                sys.exit("The server did not start.")
            print(started, end="")
            measure(int(port[1]), options.characters)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
