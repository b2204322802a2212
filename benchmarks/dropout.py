"""CPU time of a training step with each kind of dropout, on one thread.

  python -m benchmarks.dropout

The encoder has MiniLM's size and random weights, and runs packed. A step is the forward and backward pass of 32
texts, without the optimizer. The variants take turns, and each figure is a median over the rounds.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import BertConfig, BertTokenizer

from lockstep.distributed.allocator import reuse_freed_memory
from lockstep.model import masks
from lockstep.model.dropout import dropout
from lockstep.model.encoder import Encoder
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Batch, Example, Window

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
# Each takes the place of `masks.drop_rows`, so all else in the step is the same.
VARIANTS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "none": lambda values, _, p: values,
    "keyed": masks.drop_rows,
    "unkeyed, four values per draw": lambda values, _, p: dropout(values, p),
    "torch": lambda values, _, p: torch.dropout(values, p, True),
}


def minilm() -> Encoder:
    with tempfile.TemporaryDirectory() as folder:
        BertConfig(vocab_size=len(VOCABULARY), **MINILM).save_pretrained(folder)
        BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)}).save_pretrained(folder)
        encoder = Encoder(Pretrained(folder, weights=False)).train()
    encoder.pack()
    return encoder


def step_seconds(encoder: Encoder, batch: Batch, variant: str) -> float:
    with patch.object(masks, "drop_rows", VARIANTS[variant]):
        encoder.zero_grad()
        start = time.process_time()
        encoder(batch, batch.starts).sum().backward()
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=40, help="the mean length of a text")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    reuse_freed_memory()
    encoder = minilm()
    lengths = np.linspace(0.5, 1.5, 32) * arguments.tokens
    examples = [Example.of([Window([5] * length, [0] * length)]) for length in lengths.round().astype(int)]
    seconds: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    for step in range(1 + arguments.rounds):
        batch = Batch([replace(example, key=1 + 32 * step + row) for row, example in enumerate(examples)])
        for variant in VARIANTS:
            seconds[variant].append(step_seconds(encoder, batch, variant))
    print(f"{'dropout':32}{'ms per step':>12}{'against keyed':>15}")
    for variant, times in seconds.items():
        ratios = np.divide(times, seconds["keyed"])[1:]  # the first round warms up
        print(f"{variant:32}{1000 * statistics.median(times[1:]):12.0f}{statistics.median(ratios):15.3f}")


if __name__ == "__main__":
    main()
