"""The `${…}` functions of the config files, and how text is kept from being read as one."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lockstep import registry
from lockstep.seeds import digest

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # a wheel, or a checkout
FOLDERS = [CONF, *registry.subfolders("conf")]

GLUE_PLACES = (".", "glue_data", "glue")  # below data.root
GLUE_FOLDERS = ("CoLA", "SST-2", "MRPC", "QQP", "STS-B", "MNLI", "QNLI", "RTE", "WNLI")
# With these changed, a sweep continues in the same folder.
SAME_SWEEP = (
    "cluster=",
    "hydra/launcher=",
    "hydra.launcher.",
    "hydra.sweeper.n_trials=",
)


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


def register_resolvers(words: Sequence[str]) -> None:
    """`words` are the command's overrides. They name a sweep's default folder, so that a repeated command continues."""
    name = digest(sorted(word for word in words if not word.startswith(SAME_SWEEP)))

    def sweep_dir(*, _root_: DictConfig) -> str:
        return str(Path(str(_root_.run_dir or f"outputs/sweep-{name}")).expanduser().absolute())

    for resolver in (example, glue, glue_column, sweep_dir):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)


def escaped(value: Any) -> Any:
    """`value` as plain containers whose text, such as a label, OmegaConf leaves as it is."""
    if hasattr(value, "tolist"):  # a NumPy number or array
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key.item() if hasattr(key, "item") else key: escaped(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(each) for each in value]
    if value == "???":  # OmegaConf's mark for a missing value, which it has no escape for
        return "${oc.select:_,'???'}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value)) if isinstance(value, str | Path) else value
