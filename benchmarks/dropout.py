"""CPU time of a training step with each kind of dropout, on one thread.

  python -m benchmarks.dropout

The encoder has MiniLM's size and random weights, and runs packed. A step is the forward and backward pass of 32
texts, without the optimizer. The variants take turns, and each figure is a median over the rounds.
"""

import argparse
import random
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
from lockstep.model import dropout
from lockstep.model.encoder import Encoder
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Batch, Example, Window

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
# Each takes the place of `dropout.drop_rows`, so all else in the step is the same.
VARIANTS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "none": lambda values, _, p: values,
    "keyed": dropout.drop_rows,
    "unkeyed, four values per draw": lambda values, _, p: dropout.dropout(values, p),
    "torch": lambda values, _, p: torch.dropout(values, p, True),
}


def minilm() -> Encoder:
    with tempfile.TemporaryDirectory() as folder:
        BertConfig(vocab_size=len(VOCABULARY), **MINILM).save_pretrained(folder)
        BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)}).save_pretrained(folder)
        encoder = Encoder(Pretrained(folder, weights=False)).train()
    encoder.pack()
    return encoder


def step_seconds(encoder: Encoder, batch: Batch, variant: str) -> tuple[float, float]:
    """The whole step's time, and the part of it that the forward pass spends in dropout."""
    in_dropout = []

    def timed(values: Tensor, offsets: Tensor, p: float) -> Tensor:
        start = time.process_time()
        output = VARIANTS[variant](values, offsets, p)
        in_dropout.append(time.process_time() - start)
        return output

    with patch.object(dropout, "drop_rows", timed):
        encoder.zero_grad()
        start = time.process_time()
        encoder(batch, batch.starts).sum().backward()
        return time.process_time() - start, sum(in_dropout)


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
    seconds: dict[str, list[tuple[float, float]]] = {variant: [] for variant in VARIANTS}
    for step in range(1 + arguments.rounds):
        batch = Batch([replace(example, key=1 + 32 * step + row) for row, example in enumerate(examples)])
        for variant in random.Random(step).sample(list(VARIANTS), len(VARIANTS)):
            seconds[variant].append(step_seconds(encoder, batch, variant))
    print(f"{'dropout':32}{'step, ms':>10}{'against keyed':>15}{'in dropout, ms':>16}")
    for variant, times in seconds.items():  # the first round only warms up
        whole, in_dropout = 1000 * np.median(times[1:], axis=0)
        ratio = np.median(np.divide(times, seconds["keyed"])[1:, 0])
        print(f"{variant:32}{whole:10.0f}{ratio:15.3f}{in_dropout:16.1f}")


if __name__ == "__main__":
    main()
