"""What scoring costs: `evaluate` with its table against `predict`, and a validation and a table for several kinds.

  python -m benchmarks.scoring --data data [--only commands|kinds] [--folder outputs/scoring]

All figures are this process's CPU time, with the tiny encoder, one thread and no loader workers.

The commands read CLINC150's 18,000 training and validation rows, with a model that has trained on its test file. The
time that each takes for 32 rows is its start-up, and is subtracted. `evaluate` runs with an empty cache, since
`predict` keeps none, and then again with the cache that it has filled.

The kinds' figures leave out the network's passes, and include the loading. A validation is one of a training run, under
the default `checkpoint.select`. The final scoring also writes the table of rows, and computes the intervals.
"""

import argparse
import importlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from lightning.pytorch import Callback

import lockstep
from lockstep.addons.evaluate import command as evaluate
from lockstep.config.arguments import parse
from lockstep.model.network import Network

BATCH_SIZE = 32


class Case(NamedTuple):
    train: str
    val: str
    lines: int  # of `val` that are read
    steps: int
    label: str | None = None


KINDS = {
    "classification": Case("clinc150/train.csv", "clinc150/val.csv", 3001, 150),
    "tagging": Case("snips/train.jsonl", "snips/dev.jsonl", 700, 120, "slots"),
    "spans": Case("genia/train.jsonl", "genia/dev.jsonl", 640, 90),
    "relations": Case("conll04/train.jsonl", "conll04/dev.jsonl", 231, 45),
    "mlm": Case("wikitext2/test.txt", "wikitext2/valid.txt", 200, 3),
}


class Clock:
    """The CPU time of some stretches, without that of the network's passes."""

    def __init__(self) -> None:
        self.in_network, self.stretches = 0.0, list[float]()

    def now(self) -> float:
        return time.process_time() - self.in_network

    @contextmanager
    def pausing_in_network(self) -> Iterator[None]:
        forward_each = Network.forward_each

        def paused(*args: Any) -> Any:
            start, outputs = time.process_time(), forward_each(*args)
            self.in_network += time.process_time() - start
            return outputs

        with patch.object(Network, "forward_each", paused):
            yield

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start, result = self.now(), function(*args)
            self.stretches.append(self.now() - start)
            return result

        return timed


CLOCK = Clock()


class TimedValidations(Callback):
    def on_validation_start(self, *_: Any) -> None:
        self.start = CLOCK.now()

    def on_validation_end(self, *_: Any) -> None:
        CLOCK.stretches.append(CLOCK.now() - self.start)


@contextmanager
def quietly() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def seconds(name: str, *words: str) -> float:
    """Of a command that runs in this process."""
    command = importlib.import_module(f"lockstep.addons.{name}.command")
    start = time.process_time()
    with quietly():
        command.run(parse([*words, "data.num_workers=0", "trainer.accelerator=cpu"], name, ""))
    return time.process_time() - start


def train(task: dict[str, Any], run: Path, steps: int, **keys: Any) -> lockstep.Run:
    data = {"num_workers": 0, "batch_size": BATCH_SIZE, "cache_dir": run.parent / "cache"}
    trainer = {"max_steps": steps, "val_check_interval": steps // 3, "accelerator": "cpu"}
    with quietly():
        return lockstep.train({"t": task}, model="tiny", data=data, trainer=trainer, run_dir=run, **keys)


def head(source: Path, lines: int, folder: Path) -> Path:
    path = folder / f"{source.parent.name}-{lines}{source.suffix}"
    with source.open(encoding="utf-8") as file:
        path.write_text("".join(islice(file, lines)), encoding="utf-8")
    return path


def commands(data: Path, folder: Path, rounds: int) -> None:
    run, rows, clinc = folder / "intents", folder / "rows.csv", data / "clinc150"
    if not (run / "metrics.json").exists():
        train({"kind": "classification", "train": str(clinc / "test.csv")}, run, 420, optim={"lr": 1e-3})
    first, second = ((clinc / name).read_text(encoding="utf-8") for name in ("train.csv", "val.csv"))
    rows.write_text(first + second.partition("\n")[2], encoding="utf-8")

    def each_command(file: Path) -> list[float]:
        with tempfile.TemporaryDirectory() as scratch:
            scoring = ("split=test", f"tasks.t.test={file}", f"predictions={scratch}/tables")
            scoring += (f"output={scratch}/metrics.json", f"data.cache_dir={scratch}/cache")
            return [
                seconds("predict", f"run_dir={run}", f"input={file}", f"output={scratch}/results.jsonl"),
                *(seconds("evaluate", f"run_dir={run}", *scoring) for _ in range(2)),
            ]

    few = head(rows, BATCH_SIZE + 1, folder)
    each_command(few)  # for the imports
    start_up, by_round = each_command(few), [each_command(rows) for _ in range(rounds)]
    medians = [statistics.median(each) - start for start, *each in zip(start_up, *by_round, strict=True)]
    print("| 18,000 rows | Seconds | Against `predict` |\n| --- | ---: | ---: |")
    for name, median in zip(("`predict`", "`evaluate`", "`evaluate` again"), medians, strict=True):
        print(f"| {name} | {median:.2f} | {median / medians[0]:.2f}x |")


def kinds(data: Path, folder: Path, names: list[str]) -> None:
    print(f"| Per {BATCH_SIZE} rows | Each validation | The final scoring |\n| --- | ---: | ---: |")
    for name in names:
        case, timer = KINDS[name], {"timer": {"_target_": f"{__name__}.TimedValidations"}}
        val = head(data / case.val, case.lines, folder)
        task = {"kind": name, "train": str(data / case.train), "val": str(val)} | (
            {"label": case.label} if case.label else {}
        )
        CLOCK.stretches.clear()
        with CLOCK.pausing_in_network(), patch.object(evaluate, "_results", CLOCK.timed(evaluate._results)):
            run = train(task, Path(tempfile.mkdtemp(prefix=name, dir=folder)), case.steps, callbacks=timer)
            seconds("evaluate", f"run_dir={run.dir}")
        *validations, final = (
            1000 * BATCH_SIZE * each / run.metrics["val"]["t"]["examples"] for each in CLOCK.stretches
        )
        print(f"| {name} | {statistics.median(validations):.1f} ms | {final:.1f} ms |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds clinc150, snips, genia, conll04 and wikitext2")
    parser.add_argument("--folder", type=Path, help="keeps the runs, and the commands' model for the next time")
    parser.add_argument("--only", choices=["commands", "kinds"])
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--rounds", type=int, default=3, help="of the commands")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        data, folder = options.data.absolute(), (options.folder or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if options.only != "kinds":
            commands(data, folder, options.rounds)
        if options.only != "commands":
            kinds(data, folder, options.kinds)


if __name__ == "__main__":
    main()
