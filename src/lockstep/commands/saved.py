"""Settings for the commands that start from a saved model."""

from pathlib import Path
from typing import Any, TypeVar

from omegaconf import OmegaConf

from lockstep.config.arguments import Arguments
from lockstep.config.checking import settings_from
from lockstep.errors import InputError
from lockstep.model.manifest import find_model, read_manifest
from lockstep.settings import Settings


class SavedSettings(Settings):
    @property
    def model_dir(self) -> Path:
        assert self.run_dir
        return find_model(self.run_dir)


S = TypeVar("S", bound=SavedSettings)


def saved_settings(arguments: Arguments, schema: type[S]) -> S:
    """The model's tasks and seed and the run's data settings, under whatever was typed. The layout is new."""
    if not (run_dir := arguments.value("run_dir")):
        raise InputError("run_dir is missing: give a run's folder, or its model/ folder.")
    folder = find_model(run_dir)
    manifest = read_manifest(folder)
    base: dict[str, Any] = {
        "seed": manifest["seed"],
        "tasks": {name: saved["spec"] for name, saved in manifest["tasks"].items()},
    }
    if (folder.parent / "config.yaml").is_file() and (folder.parent / "provenance.json").is_file():
        data = OmegaConf.load(folder.parent / "config.yaml").data
        base["data"] = {key: data[key] for key in ("root", "batch_size", "micro_batch_size")}
        if Path(data.cache_dir).is_dir():
            base["data"]["cache_dir"] = data.cache_dir
    settings = settings_from(arguments, schema, base)
    # ZeRO shards an optimizer, and there is none here.
    return settings.changed(strategy={"name": settings.strategy.name.replace("deepspeed", "ddp")})


def check_output(output: Path | None, inputs: tuple[Path, ...] = ()) -> None:
    if output and output.is_dir():
        raise InputError(f"output: {output} is a folder. Give a file's name.")
    if output and output.exists() and any(output.samefile(file) for file in inputs):
        raise InputError(f"output: {output} is also the input, which would be lost.")
