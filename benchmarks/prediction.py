"""Prediction for two tasks, by Lockstep and by two `transformers` pipelines with the same weights.

  python -m benchmarks.prediction --banking77 banking77 --folder outputs/prediction

It trains MiniLM on Banking77's 77 intents and on four topics that follow from the intents' names, and exports it three
ways. A second run with the same folder only measures. OMP_NUM_THREADS sets the threads of every row.
"""

import argparse
import csv
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import pipeline

import lockstep
from benchmarks.measuring import measure

TASKS = ("intent", "topic")
TOPICS = ("card", "transfer", "top_up")
EXPORTS = {"pipelines": [], "onnx": ["format=onnx"], "int8": ["format=onnx", "quantize=true"]}
BATCH_SIZE = 32


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    return [
        {"text": text, "intent": intent, "topic": next((topic for topic in TOPICS if topic in intent), "other")}
        for text, intent in rows
    ]


def train(data: Path, folder: Path, steps: int) -> None:
    sets = {"train": read(data / "train.csv"), "val": read(data / "test.csv")}
    shares = zip(TASKS, (0.9, 0.1), strict=True)
    tasks = {name: {"kind": "classification", "label": name, "prob": prob, **sets} for name, prob in shares}
    trainer = {"max_steps": steps, "check_val_every_n_epoch": None, "limit_val_batches": 1, "accelerator": "cpu"}
    lockstep.train(tasks, model="minilm", trainer=trainer, optim={"lr": 2e-4}, run_dir=folder / "run")


def contenders(folder: Path) -> dict[str, Callable[[list[str]], Any]]:
    pipelines = [pipeline("text-classification", str(folder / "pipelines" / name), device="cpu") for name in TASKS]
    return {
        "two pipelines": lambda texts: [each(texts, batch_size=min(len(texts), BATCH_SIZE)) for each in pipelines],
        "predict_all": lockstep.load(folder / "run").predict_all,
        "predict_all, ONNX": lockstep.load(folder / "onnx").predict_all,
        "predict_all, ONNX int8": lockstep.load(folder / "int8").predict_all,
    }


def seconds(predict: Callable[[list[str]], Any], texts: list[str]) -> float:
    start = time.perf_counter()
    predict(texts)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--banking77", type=Path, required=True, help="the folder of train.csv and test.csv")
    parser.add_argument("--folder", type=Path, required=True, help="where the model and its exports are kept")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--texts", type=int, default=512, help="per round, for throughput")
    parser.add_argument("--singles", type=int, default=60, help="per round, for the time of one text")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    folder = options.folder.absolute()
    if not (folder / "run" / "metrics.json").exists():
        train(options.banking77, folder, options.steps)
    for name, keys in EXPORTS.items():
        if not (folder / name).exists():
            measure([sys.executable, "-m", "src.export", f"run_dir={folder / 'run'}", f"output={folder / name}", *keys])

    texts = [row["text"] for row in read(options.banking77 / "test.csv")]
    random.Random(0).shuffle(texts)
    rows = contenders(folder)
    rates: dict[str, list[float]] = {name: [] for name in rows}
    waits: dict[str, list[float]] = {name: [] for name in rows}
    for predict in rows.values():
        predict(texts[-2 * BATCH_SIZE :])
    for turn in range(options.rounds):  # the rows take turns, so that a busy moment hits all alike
        sample = texts[turn * options.texts :][: options.texts]
        for name, predict in rows.items():
            rates[name].append(len(sample) / seconds(predict, sample))
            waits[name] += [seconds(predict, [text]) for text in sample[: options.singles]]
    base_rate, base_wait = (statistics.median(each["two pipelines"]) for each in (rates, waits))
    print(f"{torch.get_num_threads()} threads\n| | Texts per second | One text |\n| --- | --- | --- |")
    for name in rows:
        rate, wait = statistics.median(rates[name]), statistics.median(waits[name])
        print(f"| {name} | {rate:,.0f} ({rate / base_rate:.1f}x) | {wait * 1000:.1f} ms ({base_wait / wait:.1f}x) |")


if __name__ == "__main__":
    main()
