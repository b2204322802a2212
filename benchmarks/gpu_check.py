"""Check each GPU path against the CPU, and time bert-base beside the Trainer. It needs no network.

  make gpu-check
  make gpu-check ARGS=--rehearse    # on the CPU, in small sizes; the paths that need a GPU then fail
  make gpu-check ARGS=--only=fused  # only the paths with this in their name, and the benchmark

It writes its tables to outputs/gpu-check.md. A failure does not stop the rest, and what is still running after
--minutes is ended and reported.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from safetensors.torch import load_file

from benchmarks import synthetic
from benchmarks.measuring import ROOT, TRAIN
from tests.support import corpus, encoders

RUN = ["mixing=round_robin", "trainer.max_steps=16", "checkpoint.select=last", "data.batch_size=7", "optim.lr=1e-3"]
RUN += ["optim.head_lr_factor=2", "data.num_workers=0", "trainer.devices=1", "model.dropout=null"]
FLOAT64, NO_DROPOUT, MICRO = "trainer.precision=64-true", "model.dropout=0", "data.micro_batch_size=3"
PLAIN, PLAIN_WITHOUT_DROPOUT, EXACT = "the CPU", "the CPU, dropout off", "exact=2 on one GPU"
FUSED, FUSED_EXACT = "model.kernels=fused", "fused exact=2 on one GPU"
REFERENCES = {
    PLAIN: [FLOAT64, "trainer.accelerator=cpu"],
    PLAIN_WITHOUT_DROPOUT: [FLOAT64, NO_DROPOUT, "trainer.accelerator=cpu"],
    EXACT: ["exact=2"],
    FUSED_EXACT: ["exact=2", FUSED],
}
SHAPES = {  # the benchmark's arguments, and the fused kernels' aim as a multiple of the Trainer's fastest row
    "Batch 32": ("--steps=600 --warm=300 --lockstep fused exact torch --profile", "5, and 2 with exact=4"),
    "Batch 256": ("--batch-size=256 --steps=100 --warm=50 --lockstep fused", "2"),
    "512 full tokens": ("--max-length=512 --full-rows --steps=40 --warm=10 --lockstep fused", "1.3"),
}
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


class Check(NamedTuple):
    settings: list[str]
    limit: float
    compares: str = "weights"  # or the validation "losses", where 16 bits make single weights wander
    reference: str = PLAIN
    gpus: int = 1


CHECKS = {
    "fused, float32": Check([FUSED, MICRO], 1e-4),
    "speed=gpu (fused)": Check(["speed=gpu", FUSED], 2e-2, "losses"),
    "fused, exact, repeated": Check(["exact=2", FUSED], 0, reference=FUSED_EXACT),
    "fused, exact, 2 GPUs": Check(["exact=2", FUSED], 0, reference=FUSED_EXACT, gpus=2),
    "fused, 2 GPUs": Check([FUSED], 1e-4, gpus=2),
    "float64": Check([FLOAT64, MICRO], 1e-9),
    "float32": Check([], 1e-4),
    "float32, padded": Check(["model.packed=false"], 1e-4),
    "TF32": Check(["trainer.tf32=true"], 2e-2, "losses"),
    "bf16": Check(["trainer.precision=bf16-mixed"], 2e-2, "losses"),
    "fp16": Check(["trainer.precision=16-mixed"], 2e-2, "losses"),
    "speed=gpu (flash)": Check(["speed=gpu", "model.kernels=torch", NO_DROPOUT], 2e-2, "losses", PLAIN_WITHOUT_DROPOUT),
    "compiled": Check(["model.compile=true"], 1e-4),
    "CUDA graphs": Check(["model.compile=reduce-overhead", MICRO], 1e-4),
    **{f"ZeRO {stage}": Check(["strategy=deepspeed", f"strategy.stage={stage}", MICRO], 1e-4) for stage in (1, 2, 3)},
    "exact, repeated": Check(["exact=2"], 0, reference=EXACT),
    "exact, 2 GPUs": Check(["exact=2"], 0, reference=EXACT, gpus=2),
    "ddp, 2 GPUs": Check([FLOAT64], 1e-9, gpus=2),
    "ZeRO 3, 2 GPUs": Check(["strategy=deepspeed", "strategy.stage=3", MICRO], 1e-4, gpus=2),
}


class Failure(Exception):
    """Its message goes into the table."""


def output_of(command: list[str], deadline: float) -> str:
    if time.monotonic() > deadline:
        raise Failure("out of time")
    process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        output = process.communicate(timeout=deadline - time.monotonic())[0]
    except subprocess.TimeoutExpired:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        raise Failure("out of time") from None
    fallbacks = [line for line in output.splitlines() if "failed its trial" in line]
    if process.returncode or fallbacks:
        print(f"{' '.join(command)}\n{output[-3000:]}", file=sys.stderr)
        causes = fallbacks or output.strip().splitlines()[-1:] or [f"exit code {process.returncode}, with no output"]
        raise Failure(causes[0].replace("|", "/")[:160])
    return output


def difference(first: Path, second: Path, compares: str) -> float:
    if compares == "weights":
        ours, theirs = (load_file(run / "model" / "model.safetensors") for run in (first, second))
        return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)
    ours, theirs = (json.loads((run / "metrics.json").read_text())["val"] for run in (first, second))
    return max(abs(ours[name]["loss"] - theirs[name]["loss"]) for name in ours)


def check_paths(checks: dict[str, Check], folder: Path, accelerator: str, gpus: int, deadline: float) -> list[str]:
    """Train every kind with a tiny encoder, once per check. Several run at once, since none is timed."""
    corpus.write(folder)
    common = [f"task={folder / 'all.yaml'}", f"model.encoder={encoders.build('bert', folder / 'tiny')}", *RUN]
    common += [f"data.cache_dir={folder / 'cache'}", f"trainer.accelerator={accelerator}"]

    def train(settings: list[str]) -> Path:
        run_dir = Path(tempfile.mkdtemp(dir=folder))
        output_of([*TRAIN, *common, *settings, f"run_dir={run_dir}"], deadline)
        return run_dir

    def row(name: str, check: Check) -> str:
        try:
            if check.gpus > gpus:
                return f"| {name} | skipped | needs {check.gpus} GPUs |"
            run_dir = train([*check.settings, f"trainer.devices={check.gpus}"])
            gap = difference(run_dir, references[check.reference].result(), check.compares)
        except Failure as failure:
            return f"| {name} | FAILED | {failure} |"
        finding = f"{check.compares} differ from {check.reference} by {gap:.0e} (limit {check.limit:.0e})"
        return f"| {name} | {'ok' if gap <= check.limit else 'FAILED'} | {finding} |"

    with ThreadPoolExecutor(max(2, min(8, psutil.cpu_count() // 2))) as pool:
        needed = {check.reference for check in checks.values()}
        references = {name: pool.submit(train, settings) for name, settings in REFERENCES.items() if name in needed}
        return ["| Path | Result | Finding |", "| --- | --- | --- |", *pool.map(row, checks, checks.values())]


def speed_command(folder: Path, rehearse: bool) -> list[str]:
    """It leaves out the Trainer's row without length grouping, which is never its fastest."""
    encoder = synthetic.encoder(folder / "base", "bert", synthetic.word_tokenizer(), **SMALL if rehearse else {})
    command = [sys.executable, "-m", "benchmarks.speed", f"--glue={synthetic.glue(folder / 'glue')}"]
    command += [f"--encoder={encoder}", "--repeats=1", "--keep-going"]
    return (
        [*command, "--rows", "grouped"]
        if rehearse
        else [*command, "--rows", "grouped", "compiled", "--bf16", "speed=gpu"]
    )


def fill_compiler_caches(command: list[str], deadline: float) -> None:
    """Compile for bert-base while the paths are checked, so that the timed runs need not."""
    with suppress(Failure):  # they will report it
        output_of([*command, "--steps=10", "--warm=5", "--rows=compiled", "--lockstep=fused"], deadline)


def check_speed(command: list[str], rehearse: bool, deadline: float) -> list[str]:
    lines = []
    for name, (shape, aim) in SHAPES.items():
        options = shape.split()
        if rehearse:  # Triton's interpreter is slow
            options += ["--steps=6", "--warm=3", "--batch-size=16"]
        try:
            output = output_of([*command, *options], deadline)
            table = "\n".join(re.findall(r"(?m)^(?:\|.*|.*: FAILED: .*|.* fastest row\.|)$", output))
        except Failure as failure:
            table = f"FAILED: {failure}"
        lines += ["", f"**{name}.** The aim, in times the Trainer's fastest row, is {aim}.", "", table.strip()]
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", default="")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--output", type=Path, default=Path("outputs", "gpu-check.md"))
    options, start = parser.parse_args(), time.monotonic()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("No GPU is visible here. To try this command on the CPU, add --rehearse.")
    gpus = 2 if options.rehearse else torch.cuda.device_count()
    device = "a rehearsal on the CPU" if options.rehearse else f"{gpus} x {torch.cuda.get_device_name()}"
    lines = [f"torch {torch.__version__}, {device}. The benchmark has random weights and random words.", ""]
    checks = {name: check for name, check in CHECKS.items() if options.only in name}
    half_time, deadline = start + 30 * options.minutes, start + 60 * options.minutes
    with tempfile.TemporaryDirectory() as folder:
        command = speed_command(Path(folder), options.rehearse)
        with ThreadPoolExecutor(1) as pool:
            if options.rehearse:
                os.environ["TRITON_INTERPRET"] = "1"
            else:
                pool.submit(fill_compiler_caches, command, half_time)
            lines += check_paths(checks, Path(folder), "cpu" if options.rehearse else "gpu", gpus, half_time)
        lines += check_speed(command, options.rehearse, deadline)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(report := "\n".join([*lines, ""]))
    print(f"{report}\nThis is also in {options.output}. It took {(time.monotonic() - start) / 60:.1f} minutes.")
    sys.exit("FAILED" in report)


if __name__ == "__main__":
    main()
