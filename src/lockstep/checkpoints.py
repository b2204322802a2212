"""Checkpoint files: plain tensors and containers, always whole, and the same under every strategy."""

import pickle
import shutil
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import InputError
from lockstep.files import replacing

FORMAT = 1
LAST = Path("checkpoints", "last.ckpt")


def save_checkpoint(content: dict[str, Any], run_dir: Path, keep: int) -> None:
    """Replace `last.ckpt`. With `keep` above 1, that many are also kept under their steps' names."""
    last = run_dir / LAST
    with replacing(last) as partial, partial.open("wb") as file:
        try:
            torch.save({"format": FORMAT, **content}, file)
        except RuntimeError as error:  # torch buries a full disk under an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    if keep > 1:
        with replacing(last.with_name(f"step-{content['global_step']:09}.ckpt")) as partial:
            shutil.copyfile(last, partial)
        for old in sorted(last.parent.glob("step-*.ckpt"))[:-keep]:
            old.unlink()


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or holds more than tensors and plain values"
        raise InputError(f"Cannot read the checkpoint {path}: {reason}.") from None
    found = content.get("format") if isinstance(content, dict) else None
    if found != FORMAT:
        raise InputError(f"{path} has format {found}, and this Lockstep reads checkpoints of format {FORMAT}.")
    return content
