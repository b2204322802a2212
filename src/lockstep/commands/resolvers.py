"""The `${…}` functions that the shipped task files use."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

PACKAGE = Path(__file__).parents[1]


def example(name: str) -> str:
    """A shipped data file, wherever Lockstep is installed."""
    return str(PACKAGE / "examples" / name)


def glue(name: str, split: str, file: str, *, _root_: DictConfig) -> Any:
    """The file in `glue.dir` if that is set, or else the hub's split."""
    if _root_.glue.dir is not None:
        return str(Path(str(_root_.glue.dir), file))
    return {"hub": _root_.glue.hub, "name": name, "split": split}


def glue_column(on_hub: Any, in_file: Any, *, _root_: DictConfig) -> Any:
    """The two distributions name some columns differently."""
    return on_hub if _root_.glue.dir is None else in_file


def register_resolvers() -> None:
    for resolver in (example, glue, glue_column):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
