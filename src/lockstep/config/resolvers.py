"""The `${…}` functions that the shipped task files use."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

PACKAGE = Path(__file__).resolve().parents[1]
GLUE_PLACES = (".", "glue_data", "glue")  # below data.root
GLUE_FOLDERS = ("CoLA", "SST-2", "MRPC", "QQP", "STS-B", "MNLI", "QNLI", "RTE", "WNLI")


def example(name: str) -> str:
    """A shipped data file, wherever Lockstep is installed."""
    return str(PACKAGE / "examples" / name)


def _glue_folder(config: DictConfig) -> str | None:
    if config.glue.dir is not None:
        return str(config.glue.dir)
    root = Path(str(config.data.root)).expanduser()
    return next((place for place in GLUE_PLACES if any((root / place / name).is_dir() for name in GLUE_FOLDERS)), None)


def glue(name: str, split: str, file: str, *, _root_: DictConfig) -> Any:
    """The file in a glue_data folder if there is one, or else the hub's split."""
    folder = _glue_folder(_root_)
    return {"hub": _root_.glue.hub, "name": name, "split": split} if folder is None else str(Path(folder, file))


def glue_column(on_hub: Any, in_file: Any, *, _root_: DictConfig) -> Any:
    """The two distributions name some columns differently."""
    return on_hub if _glue_folder(_root_) is None else in_file


def register_resolvers() -> None:
    for resolver in (example, glue, glue_column):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
