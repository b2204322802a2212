"""Settings for the commands that start from a saved model."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from lockstep.addons.saved_runs.folders import GRAPH, find_model_or_export, owner_of
from lockstep.addons.saved_runs.recorded import places, recorded_settings
from lockstep.config.arguments import Arguments
from lockstep.config.checking import settings_from
from lockstep.errors import InputError
from lockstep.readers.sources import files_at
from lockstep.settings import Settings
from lockstep.storage.manifest import check_imports, import_paths, read_manifest

# Keys of training that a command on a saved model may use too. A `*` stands for any task's name, or any of its keys.
DEVICE_KEYS = {"trainer.accelerator", "trainer.devices"}
LAUNCH_KEYS = {"trainer.num_nodes", "strategy", "strategy.name", "trainer.strategy"}
SPEED_KEYS = {"speed", "trainer.precision", "model.packed", "model.attention"}
BATCH_KEYS = {"data.batch_size", "data.micro_batch_size", "data.micro_batch_tokens"}
LOOP_KEYS = {"exact", "timeout_s", "data.num_workers", "trainer.tf32", "model.kernels"}
DATA_SET_KEYS = {"seed", "data.root", "data.cache_dir", "tasks.*.*"}


class SavedSettings(Settings):
    @property
    def model_dir(self) -> Path:
        assert self.run_dir
        return find_model_or_export(self.run_dir)

    def used_keys(self) -> set[str]:
        """The keys and groups of training that have an effect on this command."""
        return set()


S = TypeVar("S", bound=SavedSettings)


def saved_settings(arguments: Arguments, schema: type[S]) -> S:
    """The model's tasks and seed and the run's data settings, under whatever was typed. The layout is new."""
    if not (run_dir := arguments.value("run_dir")):
        raise InputError("run_dir is missing: give a run's folder, or its model/ folder.")
    folder = find_model_or_export(run_dir)
    settings = settings_from(arguments, schema, recorded_settings(folder))
    refuse_unused_keys(arguments, settings)
    check_imports(import_paths(read_manifest(folder)), Path(run_dir), settings.trust_code)
    # ZeRO shards an optimizer, and there is none here.
    return settings.changed(strategy={"name": settings.strategy.name.replace("deepspeed", "ddp")})


def refuse_unused_keys(arguments: Arguments, settings: SavedSettings) -> None:
    own = type(settings).model_fields.keys() - Settings.model_fields.keys() - {"typed_keys"}
    used = settings.used_keys() | own | {"run_dir", "trust_code"}
    if settings.run_dir and (settings.model_dir / GRAPH).is_file():  # an ONNX export
        used -= {"model.packed", "model.attention", "model.kernels"}
    for key in _dotted_keys(arguments.changes()):
        match key.split("."):
            case ["tasks", _]:  # `~tasks.NAME` leaves a task out
                has_effect = True
            case ["tasks", _, task_key, *_]:
                has_effect = "tasks.*.*" in used or f"tasks.*.{task_key}" in used
            case _:
                has_effect = key in used or key == "hydra.searchpath"
        if not has_effect:
            raise InputError(f"{key} has no effect on this `{arguments.command}` command. Leave it out.")


def _dotted_keys(changes: Iterable[tuple[str, Any]], prefix: str = "") -> Iterator[str]:
    """`trainer={devices: 2}` sets `trainer.devices`."""
    for key, value in changes:
        if isinstance(value, dict) and value:
            yield from _dotted_keys(value.items(), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def data_files(settings: SavedSettings) -> Iterator[Path]:
    """The files of every set that the model was trained with, or that `settings` names now."""
    recorded = recorded_settings(settings.model_dir)
    sets = places(recorded["tasks"]) + places({name: dict(spec) for name, spec in settings.tasks.items()})
    for root in {settings.data.root, Path(recorded["data"].get("root", settings.data.root))}:
        yield from files_at(sets, root)


def check_output(output: Path | None, inputs: Iterable[Path] = (), folder: bool = False) -> None:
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
