"""Compile the fused kernels for a GPU that need not be there, and print how long each took.

  python -m benchmarks.compile_kernels --capabilities 80 90

It makes the launches of a training step and of a validation, for a layer of bert-base's size. So it compiles just what
a run would, for the same types and alignments. The compiler's cache starts empty.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from lockstep.addons.kernels import adamw, launching, norms
from lockstep.addons.kernels.attention import Attention

TOKENS = 128


def launch_all(hidden: int, heads: int, dtype: torch.dtype, dropouts: list[bool]) -> None:
    tiles = launching.tiles_for(torch.device("cuda"), dtype)
    places, norm = torch.zeros(TOKENS, dtype=torch.int32), torch.nn.LayerNorm(hidden)
    attention = Attention(places, places, heads, tiles)
    qkv, raised = (torch.empty(TOKENS, times * hidden, dtype=dtype) for times in (3, 4))
    parts = torch.empty(TOKENS // tiles.tokens_per_part, 13 * hidden)
    for is_on in dropouts:
        drop = launching.Drop(torch.zeros(1, dtype=torch.uint8), places, 1.1) if is_on else launching.Drop()
        attended, log_sums = attention.forward(qkv, drop)
        attention.backward(attended, qkv, attended, log_sums, drop)
        states, normed = norms.add_and_norm(attended, attended.float(), norm, drop, tiles)
        norms.add_and_norm_backward(states, normed, norm, drop, parts, tiles)
    norms.bias_backward(qkv, parts, tiles)
    norms.bias_backward(raised, parts, tiles, before_gelu=raised)
    adamw.AdamW(norm.parameters()).step()


def resources(kernel: Any) -> tuple[int, int]:
    """The registers of a thread, and the bytes that did not fit them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    assert found
    return int(found[1]), int(found[2])


def compile_in_place_of_launching(capability: int) -> None:
    """Each new kernel prints a row of the table."""
    target, seen = GPUTarget("cuda", capability, 32), set()
    answers = {"get_current_target": target, "get_current_device": capability, "get_current_stream": 0}
    driver = SimpleNamespace(**{name: lambda *_, answer=answer: answer for name, answer in answers.items()})
    triton.runtime.driver.set_active(driver)

    def launcher(function: Any, grid: Any) -> Any:
        def compile_once(*arguments: Any, **named: Any) -> None:
            start = time.process_time() + sum(os.times()[2:4])  # with the assembler, which is another process
            kernel = function.warmup(*arguments, grid=grid, **named)
            seconds = time.process_time() + sum(os.times()[2:4]) - start
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                absent = [name for name, value in zip(function.arg_names, arguments, strict=False) if value is None]
                name = kernel.name + (f", no {absent[0]}" if absent else "")
                atomic = "yes" if re.search(r"\s(atom|red)\.", kernel.asm["ptx"]) else "no"
                cells = (f"sm_{capability}", name, f"{seconds:.1f}", *resources(kernel), kernel.metadata.shared, atomic)
                print("|", " | ".join(map(str, cells)), "|", flush=True)

        return compile_once

    triton.JITFunction.__getitem__ = launcher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capabilities", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--only-with-dropout", action="store_true", help="leave out the simpler form of each kernel")
    options = parser.parse_args()
    launching.INTERPRETER_TILES = launching.GPU_TILES
    print("| GPU | Kernel | CPU seconds | Registers | Spilled bytes | Shared bytes | Atomic |")
    print("| --- | --- | ---: | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        for capability in options.capabilities:
            compile_in_place_of_launching(capability)
            dropouts = [True] if options.only_with_dropout else [True, False]
            launch_all(options.hidden, options.heads, getattr(torch, options.dtype), dropouts)


if __name__ == "__main__":
    main()
