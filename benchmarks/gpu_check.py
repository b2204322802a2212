"""Check each GPU path against the CPU, and time bert-base beside the Trainer. It needs no network.

  make gpu-check
  make gpu-check ARGS=--rehearse                     # on the CPU, in small sizes; the paths that need a GPU then fail
  make gpu-check ARGS='--parts paths --only=fused'   # only the paths with this in their name
  make gpu-check ARGS='--parts targets --minutes=9'

It has three parts. `paths` trains a tiny encoder in each way. `targets` times the fused kernels beside the Trainer, in
three shapes. `race` times them beside flash attention and `model.compile`, in the same shapes.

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
from lockstep.distributed.gpus import AMPERE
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
    "batch 32": ("--steps=600 --warm=300", 5),
    "batch 256": ("--batch-size=256 --steps=100 --warm=50", 2),
    "512 full tokens": ("--max-length=512 --full-rows --steps=40 --warm=10", 1.3),
}
PARTS = ("paths", "targets", "race")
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
    "speed=gpu (torch's kernels)": Check(
        ["speed=gpu", "model.kernels=torch", NO_DROPOUT], 2e-2, "losses", PLAIN_WITHOUT_DROPOUT
    ),
    "compiled": Check(["model.compile=true"], 1e-4),
    "CUDA graphs": Check(["model.compile=reduce-overhead", MICRO], 1e-4),
    **{f"ZeRO {stage}": Check(["strategy=deepspeed", f"strategy.stage={stage}", MICRO], 1e-4) for stage in (1, 2, 3)},
    "exact, repeated": Check(["exact=2"], 0, reference=EXACT),
    "exact, 2 GPUs": Check(["exact=2"], 0, reference=EXACT, gpus=2),
    "ddp, 2 GPUs": Check([FLOAT64], 1e-9, gpus=2),
    "fp16, 2 GPUs": Check(["trainer.precision=16-mixed", MICRO], 2e-2, "losses", gpus=2),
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


def has_fused_kernels(accelerator: str) -> bool:
    return accelerator == "cpu" or torch.cuda.get_device_capability() >= AMPERE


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
            if FUSED in check.settings and not has_fused_kernels(accelerator):
                return f"| {name} | skipped | needs Ampere or newer |"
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


def timed(command: list[str], options: str, rehearse: bool, deadline: float) -> str:
    """The benchmark's tables and findings."""
    small = ["--steps=6", "--warm=3", "--batch-size=16"] * rehearse  # Triton's interpreter is slow
    try:
        output = output_of([*command, *options.split(), *small], deadline)
    except Failure as failure:
        return f"FAILED: {failure}"
    return "\n".join(re.findall(r"(?m)^(?:\|.*|.*: FAILED: .*|.* fastest row\.|)$", output)).strip()


def check_targets(command: list[str], rehearse: bool, deadline: float) -> list[str]:
    summary = ["| bert-base, fused kernels | Times the Trainer's fastest row | Aim |", "| --- | ---: | ---: |"]
    details = []
    for number, (name, (shape, aim)) in enumerate(SHAPES.items()):
        table = timed(command, f"{shape} --lockstep fused{' --profile' * (number == 0)}", rehearse, deadline)
        found = re.search(r"fused kernels: ([\d.]+) times", table)
        summary.append(f"| {name} | {found[1] if found else 'FAILED'} | {aim} |")
        details += ["", f"**At {name}.**", "", table]
    return [*summary, *details]


def race(command: list[str], rehearse: bool, deadline: float) -> list[str]:
    lines = ["Under `speed=gpu`, torch's kernels have flash attention. A ratio above 1 beats the fused kernels."]
    rivals = "torch" if rehearse else "torch compiled graphs"
    for number, (name, (shape, _)) in enumerate(SHAPES.items()):
        table = timed(
            command, f"{shape} --rows --lockstep fused {rivals}{' exact' * (number == 0)}", rehearse, deadline
        )
        lines += ["", f"**At {name}.**", "", table]
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="")
    parser.add_argument("--minutes", type=float, default=40)
    parser.add_argument("--output", type=Path, default=Path("outputs", "gpu-check.md"))
    options, start = parser.parse_args(), time.monotonic()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("No GPU is visible here. To try this command on the CPU, add --rehearse.")
    gpus = 2 if options.rehearse else torch.cuda.device_count()
    device = "a rehearsal on the CPU" if options.rehearse else f"{gpus} x {torch.cuda.get_device_name()}"
    lines = [f"torch {torch.__version__}, {device}. The benchmark has random weights and random words."]
    checks = {name: check for name, check in CHECKS.items() if options.only in name}
    accelerator, deadline = "cpu" if options.rehearse else "gpu", start + 60 * options.minutes
    timings = {part: run for part, run in (("targets", check_targets), ("race", race)) if part in options.parts}
    if timings and not has_fused_kernels(accelerator):
        lines, timings = [*lines, "", "Nothing is timed, since the fused kernels need Ampere or newer."], {}
    with tempfile.TemporaryDirectory() as folder:
        if options.rehearse:
            os.environ["TRITON_INTERPRET"] = "1"
        command = speed_command(Path(folder), options.rehearse) if timings else []
        if "paths" in options.parts:
            share = start + (deadline - start) / (1 + len(timings))
            with ThreadPoolExecutor(1) as pool:
                if timings and not options.rehearse:
                    pool.submit(fill_compiler_caches, command, share)
                lines += ["", "## Paths", "", *check_paths(checks, Path(folder), accelerator, gpus, share)]
        for part, run in timings.items():
            lines += ["", f"## {part.title()}", "", *run(command, options.rehearse, deadline)]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(report := "\n".join([*lines, ""]))
    print(f"{report}\nThis is also in {options.output}. It took {(time.monotonic() - start) / 60:.1f} minutes.")
    sys.exit("FAILED" in report)


if __name__ == "__main__":
    main()
