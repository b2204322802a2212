"""What the kernels' launches share: the sizes of their tiles, and their dropout masks."""

from typing import NamedTuple

import torch
from torch import Tensor

TOKEN_MULTIPLE = 128  # every pack is a multiple of this, and so of each tile, so no kernel has to mask its rows
OPTIONS = {"enable_fp_fusion": True}  # of the compiler. Its default differs between versions of Triton.


class Tiles(NamedTuple):
    """How much one program of each kernel takes on. Nothing is picked by timing, since that would change the bits."""

    attention: int
    attention_step: int  # at 64, the keys' gradient no longer fits an Ampere GPU's registers
    norm_rows: int
    bias_rows: int
    bias_columns: int
    tokens_per_part: int  # a column sum is written in parts, each by its own program
    optimizer: int


GPU_TILES = Tiles(
    attention=64, attention_step=32, norm_rows=2, bias_rows=4, bias_columns=256, tokens_per_part=8, optimizer=1024
)
GPU_FLOAT32_TILES = GPU_TILES._replace(attention=32, attention_step=16)  # without tensor cores, it needs more registers
# Triton's interpreter takes about as long for a large program as for a small one.
INTERPRETER_TILES = Tiles(128, 128, 128, 128, 512, 128, 2**16)


def tiles_for(device: torch.device, dtype: torch.dtype = torch.float32) -> Tiles:
    """The tiles for matrix products in `dtype`."""
    if device.type == "cpu":
        return INTERPRETER_TILES
    return GPU_FLOAT32_TILES if dtype == torch.float32 else GPU_TILES


class Drop(NamedTuple):
    """One dropout, with the masks of `lockstep.model.dropout`. `Drop()` is no dropout.

    Attributes:
        mask: The long mask.
        offsets: Where each token's slice of it starts.
        boost: Multiplies the values that are kept.
    """

    mask: Tensor | None = None
    offsets: Tensor | None = None
    boost: float = 1.0
