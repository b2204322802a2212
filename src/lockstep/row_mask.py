"""Some rows of a source, in a form that a saved model can hold."""

import base64
import zlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RowMask:
    """`text` has a bit per row, compressed."""

    text: str

    @classmethod
    def of(cls, mask: np.ndarray) -> "RowMask":
        return cls(base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode())

    def mask(self, rows: int | None = None) -> np.ndarray:
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.text)), np.uint8)
        return np.unpackbits(bits, count=rows).view(bool)
