"""Settings for the commands that start from a saved model."""

from pathlib import Path
from typing import Any, TypeVar

from omegaconf import OmegaConf

from lockstep.config.arguments import Arguments
from lockstep.config.checking import settings_from
from lockstep.errors import InputError
from lockstep.model.manifest import find_model, import_paths, read_manifest
from lockstep.readers.sources import files_at
from lockstep.run_folder import owner_of
from lockstep.settings import Settings
from lockstep.trust import check_imports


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
    if data := _run_data(folder):
        base["data"] = data
    settings = settings_from(arguments, schema, base)
    check_imports(import_paths(manifest), Path(run_dir), settings.trust_code)
    # ZeRO shards an optimizer, and there is none here.
    return settings.changed(strategy={"name": settings.strategy.name.replace("deepspeed", "ddp")})


def _run_data(model_dir: Path) -> dict[str, Any]:
    """The data settings of the run that holds `model_dir`, if it is in one."""
    folder = model_dir
    if not ((folder.parent / "config.yaml").is_file() and (folder.parent / "provenance.json").is_file()):
        return {}
    data = OmegaConf.load(folder.parent / "config.yaml").data
    found = {key: data[key] for key in ("root", "batch_size", "micro_batch_size")}
    return found | ({"cache_dir": data.cache_dir} if Path(data.cache_dir).is_dir() else {})


def data_files(settings: SavedSettings) -> tuple[Path, ...]:
    """The files of every set that the model was trained with, or that `settings` names now."""
    saved = [task["spec"] for task in read_manifest(settings.model_dir)["tasks"].values()]
    specs = [*saved, *map(dict, settings.tasks.values())]
    roots = {settings.data.root, Path(_run_data(settings.model_dir).get("root", settings.data.root))}
    places = [spec.get(split) for spec in specs for split in ("train", "val", "test")]
    return tuple(file for root in roots for file in files_at(places, root))


def check_output(output: Path | None, inputs: tuple[Path, ...] = (), folder: bool = False) -> None:
    """Refuse an `output` that would replace one of `inputs`, or a part of any run or saved model.

    Args:
        output: Where the command will write, or None for the terminal.
        inputs: Data files that must be kept.
        folder: Whether the command writes a folder, as against one file.
    """
    if output is None:
        return
    if output.is_dir() and not folder:
        raise InputError(f"output: {output} is a folder. Give a file's name.")
    if output.exists() and any(output.samefile(file) for file in inputs):
        raise InputError(f"output: {output} is also the input or a task's data, which would be lost.")
    for path in (output.parent.resolve() / output.name, output.resolve()):
        if owner := owner_of(path):
            raise InputError(f"output: {output} is part of the run or model in {owner}. Choose another name.")
