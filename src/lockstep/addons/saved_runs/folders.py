"""What a folder holds: a run, a saved model or an ONNX export."""

from os import PathLike
from pathlib import Path

from lockstep.storage.manifest import MANIFEST, WEIGHTS, find_model
from lockstep.storage.run_folder import LOGGER_ID, RECORD, WRITES

GRAPH = "model.onnx"
MODEL_FILES = {MANIFEST, "README.md", "merges.txt", "*config.json", "*token*.json", "*vocab.*", "*.model", "*.codes"}
MODEL_FILES |= {"*.safetensors", "*.onnx", "*.bin", "*.npy", "*.jinja"}


def is_onnx(folder: Path) -> bool:
    """Whether `export format=onnx` wrote `folder`."""
    return (folder / MANIFEST).is_file() and (folder / GRAPH).is_file() and not (folder / WEIGHTS).exists()


def find_model_or_export(path: str | PathLike[str]) -> Path:
    """`path` is a run folder, a `model/` folder or an ONNX export."""
    return folder if is_onnx(folder := Path(path).expanduser()) else find_model(path)


def owner_of(path: Path) -> Path | None:
    """The run or saved model that `path` is a part of, or that it would replace a part of. Other names are free."""
    if (path / MANIFEST).is_file() and (path / WEIGHTS).is_file():
        return path
    in_model = any((path.parent / name).is_file() for name in (WEIGHTS, GRAPH, "pytorch_model.bin"))
    if in_model and any(path.match(pattern) for pattern in MODEL_FILES):
        return path.parent
    for part in (path, *path.parents):
        is_written = part.name in (*WRITES, RECORD, "train.log", ".lock") or part.match(LOGGER_ID.format("*"))
        if is_written and (part.parent / RECORD).is_file():
            return part.parent
    return None
