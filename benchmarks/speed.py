"""Real tokens per second of `src.train` and of `transformers.Trainer`, side by side.

  python -m benchmarks.speed --glue glue_data
  python -m benchmarks.speed --glue glue_data --scaling
  python -m benchmarks.speed --glue glue_data --encoder google-bert/bert-base-uncased --steps 600 --bf16 speed=gpu
  python -m benchmarks.speed --glue glue_data --lockstep torch fused exact --profile --bf16 speed=gpu

Further key=value arguments go to Lockstep. Every row trains once on the same examples: whole batches
picked from the Trainer's own length grouping of each full set, so that grouping is as tight as in a long run.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks import synthetic
from benchmarks.measuring import TRAIN, measure
from lockstep.mixing import Plan
from lockstep.readers.labels import LabelReader
from lockstep.readers.sources import locate
from lockstep.tasks.spec import TaskSpec

GLUE = {  # folder: text columns, label column
    "CoLA": ([3], 1),
    "MRPC": (["#1 String", "#2 String"], "Quality"),
    "RTE": (["sentence1", "sentence2"], "label"),
    "SST-2": (["sentence"], "label"),
    "STS-B": (["sentence1", "sentence2"], "score"),
}
TRAINER_ROWS = {  # the row's name, whether it is grouped by length (and given Lockstep's allocator), and compiled
    "dynamic": ("Trainer, dynamic padding", False, False),
    "grouped": ("Trainer, grouped by length", True, False),
    "compiled": ("Trainer, grouped and compiled", True, True),
}
LOCKSTEP_ROWS = {  # the row's name, and its settings
    "given": ("Lockstep", []),
    "torch": ("Lockstep, torch's kernels", ["model.kernels=torch"]),
    "compiled": ("Lockstep, torch's kernels, compiled", ["model.kernels=torch", "model.compile=true"]),
    "graphs": ("Lockstep, torch's kernels, in CUDA graphs", ["model.kernels=torch", "model.compile=reduce-overhead"]),
    "fused": ("Lockstep, fused kernels", ["model.kernels=fused"]),
    "exact": ("Lockstep, fused kernels, exact=4", ["model.kernels=fused", "exact=4"]),
}
SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


class Work:
    """The examples of one run, as files for Lockstep and as tokenised batches for the Trainer."""

    def __init__(self, options: argparse.Namespace, batch_size: int, folder: Path) -> None:
        self.options, self.batch_size, self.folder = options, batch_size, folder
        self.tokenizer = AutoTokenizer.from_pretrained(options.encoder)
        sets = {name: self._read(name) for name in GLUE}
        self.plan = Plan({name: len(rows) for name, rows in sets.items()}, batch_size, steps=options.steps)
        counts, shares = self.plan.counts(options.steps), self.plan.mean_shares()
        self.groups = {name: self._pick(rows, counts[name]) for name, rows in sets.items() if counts[name]}
        tasks = {}
        for name, groups in self.groups.items():
            rows = [
                {"a": row["texts"][0], "b": row["texts"][-1], "label": row["labels"]}
                for group in groups
                for row in group
            ]
            (folder / f"{name}.json").write_text(json.dumps(rows))
            tasks[name] = {
                "kind": "regression" if name == "STS-B" else "classification",
                "train": str(folder / f"{name}.json"),
                "text": ["a", "b"][: len(GLUE[name][0])],
                "prob": shares[name],
            }
        (folder / "tasks.yaml").write_text("# @package _global_\n" + json.dumps({"tasks": tasks}))

    def _read(self, name: str) -> list[dict]:
        texts, label = GLUE[name]
        spec = TaskSpec(kind="classification", train=f"{name}/train.tsv", text=texts, label=label)
        rows = [(*doc.texts, *doc.labels) for doc in LabelReader(spec).read(locate(spec.train, self.options.glue))]
        labels = sorted({row[-1] for row in rows})
        columns = [[row[i] for row in rows] for i in range(len(texts))]
        if self.options.full_rows:  # every input fills the length, so there is no padding to save
            words = self.options.max_length
            columns = [[" ".join(islice(cycle(text.split()), words)) for text in column[:5000]] for column in columns]
        encoded = self.tokenizer(*columns, truncation=True, max_length=self.options.max_length)
        return [
            {key: values[i] for key, values in encoded.items()}
            | {"texts": texts, "labels": float(row[-1]) if name == "STS-B" else labels.index(row[-1])}
            for i, (row, *texts) in enumerate(zip(rows, *columns, strict=False))
        ]

    def _pick(self, rows: list[dict], count: int) -> list[list[dict]]:
        """`count` length-grouped batches, spread evenly from the shortest to the longest."""
        lengths, size = [len(row["input_ids"]) for row in rows], self.batch_size
        order = get_length_grouped_indices(lengths, size, generator=torch.Generator().manual_seed(0))
        groups = [order[start : start + size] for start in range(0, len(order) - size + 1, size)]
        groups.sort(key=lambda group: sum(lengths[i] for i in group))
        picked = [[rows[i] for i in groups[int((k + 0.5) * len(groups) / count)]] for k in range(count)]
        return random.Random(0).sample(picked, count)

    def trainer(self, grouped: bool, compiled: bool) -> dict[str, float]:
        batches = []
        for draw in (self.plan[step] for step in range(self.plan.steps)):
            rows = [row for group in self.groups[draw.task] for row in group]
            if not grouped:
                random.Random(0).shuffle(rows)
            start = sum(batch["task"] == list(GLUE).index(draw.task) for batch in batches) * self.batch_size
            rows = [{k: v for k, v in row.items() if k != "texts"} for row in rows[start : start + self.batch_size]]
            batches.append({"task": list(GLUE).index(draw.task), "rows": rows})
        job = {key: getattr(self.options, key) for key in ("encoder", "warm", "bf16")}
        job |= {"batches": batches, "outputs": [2, 2, 2, 2, 1], "folder": str(self.folder)}
        (self.folder / "job.json").write_text(json.dumps(job | {"tuned": grouped, "compiled": compiled}))
        cost = measure([sys.executable, "-m", "benchmarks.hf_trainer", str(self.folder / "job.json")])
        result = json.loads((self.folder / "result.json").read_text())
        return {
            "speed": result["tokens"] / result["seconds"],
            "computed": result["computed"] / result["tokens"],
            "other_s": cost.seconds - result["seconds"],
            "peak_mb": cost.peak_mb,
        }

    def lockstep(self, ranks: int = 1, *overrides: str, **environment: str) -> dict[str, float]:
        options, run_dir = self.options, Path(tempfile.mkdtemp(dir=self.folder))
        settings = {
            "task": self.folder / "tasks.yaml",
            "run_dir": run_dir,
            "model.encoder": options.encoder,
            "model.dropout": "null",  # the encoder's own, as the Trainer has
            "data.batch_size": self.batch_size,
            "data.max_length": options.max_length,
            "data.cache_dir": self.folder / "cache",
            "trainer.devices": ranks,
            "trainer.precision": "bf16-mixed" if options.bf16 else "32-true",
            "trainer.max_steps": options.steps,
            "trainer.log_every_n_steps": options.warm,
        }
        words = [f"{key}={value}" for key, value in settings.items()]
        cost = measure([*TRAIN, *words, *options.overrides, *overrides], **environment)
        with (run_dir / "csv" / "metrics.csv").open() as file:
            timed = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)][1:]
        seconds = sum(row["speed/seconds"] for row in timed)
        return {
            "speed": sum(row["speed/tokens_per_s"] * row["speed/seconds"] for row in timed) / seconds,
            "computed": 1.0,
            "other_s": cost.seconds - seconds,
            "peak_mb": cost.peak_mb,
            "wait": sum(row["speed/data_wait"] * row["speed/seconds"] for row in timed) / seconds,
        }

    def profile(self, *overrides: str) -> str:
        """A table of a step's time by kernel. It is a run of its own, since a profiler slows the launches."""
        output = self.folder / "profile.md"
        arguments = {"_target_": "benchmarks.profiling.KernelProfile", "output": output}
        arguments["steps"] = min(10, self.options.steps - self.options.warm)
        self.lockstep(1, *overrides, *(f"callbacks.profile.{key}={value}" for key, value in arguments.items()))
        return output.read_text()


def peak_flops(size: int = 2048) -> float:
    """The cores' best rate in a large float32 product, by torch's default library or by oneDNN."""
    values, best = torch.randn(size, size), 0.0
    for matrix in [values, values.to_mkldnn()] if torch.backends.mkldnn.is_available() else [values]:
        seconds = min(timeit.repeat(partial(torch.nn.functional.linear, matrix, matrix), number=1, repeat=5))
        best = max(best, 2 * size**3 / seconds)
    return best


def flops_per_token(config: Any) -> int:
    """Of a BERT's linear layers, forwards and backwards. After the last attention, Lockstep computes one token."""
    hidden, inner = config.hidden_size, config.intermediate_size
    after_attention = hidden**2 + 2 * hidden * inner
    return 6 * (config.num_hidden_layers * (3 * hidden**2 + after_attention) - after_attention)


def compare_with_trainer(speeds: dict[str, float]) -> None:
    fastest = max((speed for name, speed in speeds.items() if name.startswith("Trainer")), default=0)
    for name, speed in speeds.items():
        if fastest and name.startswith("Lockstep"):
            print(f"\n{name}: {speed / fastest:.2f} times the Trainer's fastest row.")


def report(results: dict[str, list[dict[str, float]]], chart: Path | None) -> None:
    print("\n| | Real tokens/s: median (range) | Ratio | Computed ÷ real | Start and warm-up | Peak RAM | Data wait |")
    print("| --- |" + " ---: |" * 6)
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()
    }
    first = next(iter(medians.values()))["speed"]
    for name, median in medians.items():
        speeds = [run["speed"] for run in results[name]]
        wait = f"{median['wait']:.1%}" if "wait" in median else ""
        print(
            f"| {name} | {median['speed']:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
            f"| {median['speed'] / first:.2f} | {median['computed']:.2f} | {results[name][0]['other_s']:.0f} s",
            f"| {median['peak_mb']:,.0f} MB | {wait} |",
        )
    compare_with_trainer({name: median["speed"] for name, median in medians.items()})
    if chart:
        from lockstep.addons.report import plots

        with plots.chart(chart, 6.4, 2.0, kind=chart.suffix[1:]) as axes:
            colors = [plots.BLUE if name.startswith("Lockstep") else plots.GREY for name in medians]
            bars = axes.barh(list(medians), [median["speed"] for median in medians.values()], color=colors)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set(xlabel="real tokens per second", xmargin=0.1)
            axes.invert_yaxis()


def arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--glue", type=Path, required=True, help="a glue_data folder")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=32, help="per rank")
    parser.add_argument("--max-length", type=int, default=128)
    parser.add_argument("--full-rows", action="store_true", help="repeat each text until it fills --max-length")
    parser.add_argument("--steps", type=int, default=35)
    parser.add_argument("--warm", type=int, default=5, help="steps left out of the timing")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", nargs="*", choices=TRAINER_ROWS, default=list(TRAINER_ROWS), help="of the Trainer")
    parser.add_argument("--lockstep", nargs="+", choices=LOCKSTEP_ROWS, default=["given"], help="its rows")
    parser.add_argument(
        "--profile", action="store_true", help="also show a step by kernel: of the fused row, or the first"
    )
    parser.add_argument("--keep-going", action="store_true", help="report a row that fails, and run the others")
    parser.add_argument("--family", help="random weights of this family, with the size and tokenizer of --encoder")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--scaling", action="store_true", help="2 ranks against 1, one thread each")
    parser.add_argument("--chart", type=Path)
    return parser.parse_intermixed_args()


@contextmanager
def reporting_failure(name: str, keep_going: bool) -> Iterator[None]:
    try:
        yield
    except SystemExit as failure:
        if not keep_going:
            raise
        print(f"{failure}\n{name}: FAILED: {str(failure).strip().splitlines()[-1]}", flush=True)


def run_in_turns(rows: dict[str, Any], options: argparse.Namespace) -> tuple[dict[str, list], list[float]]:
    """Each row's results, and on a CPU its peak rates. In turns, so that a drifting machine treats all rows alike."""
    results, peaks = defaultdict(list), []
    for _ in range(options.repeats):
        if not torch.cuda.is_available():
            peaks.append(peak_flops())
        for name, row in rows.items():
            with reporting_failure(name, options.keep_going):
                result = row()
                results[name].append(result)
                print(f"{name}: {result['speed']:,.0f} tokens/s", flush=True)
    return results, peaks


def main() -> None:
    options = arguments(__doc__)
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as two:
        config = AutoConfig.from_pretrained(options.encoder)
        if options.family:
            tokenizer = AutoTokenizer.from_pretrained(
                options.encoder, model_input_names=["input_ids", "attention_mask"]
            )
            sizes = {key: getattr(config, key) for key in SIZES}
            options.encoder = str(synthetic.encoder(Path(one, "encoder"), options.family, tokenizer, **sizes))
        work = Work(options, options.batch_size, Path(one))
        if options.scaling:
            double = Work(options, 2 * options.batch_size, Path(two))
            rows = {
                "Lockstep, 1 rank": lambda: work.lockstep(1, OMP_NUM_THREADS="1"),
                "Lockstep, 2 ranks": lambda: double.lockstep(2, OMP_NUM_THREADS="1"),
            }
        else:
            rows = {name: partial(work.trainer, *how) for name, *how in map(TRAINER_ROWS.get, options.rows)}
            for name, settings in map(LOCKSTEP_ROWS.get, options.lockstep):
                rows[name] = partial(work.lockstep, 1, *settings)
        results, peaks = run_in_turns(rows, options)
        if results:
            report(results, options.chart)
        profiled, settings = LOCKSTEP_ROWS["fused" if "fused" in options.lockstep else options.lockstep[0]]
        if options.profile and profiled in results:
            with reporting_failure("The profile", options.keep_going):
                print(f"\n{work.profile(*settings)}")
    if config.model_type == "bert" and "Lockstep" in results and peaks and not options.family:
        peak, speed = statistics.median(peaks), statistics.median(run["speed"] for run in results["Lockstep"])
        share = speed * flops_per_token(config) / peak
        print(f"\nLockstep's linear layers alone are {share:.0%} of the matrix-product peak, {peak / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
