"""Write a model that runs without Lockstep.

  lockstep export run_dir=R output=DIR [name=TASK]
  lockstep export run_dir=R output=DIR format=onnx [quantize=true] [name=TASK]

The first writes one folder per task that plain `transformers` loads. The second writes one ONNX graph with all
heads, which `predict`, `evaluate`, `serve` and `lockstep.load` open too. `quantize` stores its weights as int8,
and prints what that costs each task on its validation data.

An export is loaded with its own library and compared with the model first. If that fails, nothing is written.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from lockstep.addons.export.huggingface import export_tasks
from lockstep.addons.export.model_card import has_our_card
from lockstep.addons.export.recipe import recipe_for
from lockstep.addons.saved_runs.folders import is_onnx
from lockstep.addons.saved_runs.network import adopt_specs
from lockstep.addons.saved_runs.saved import DATA_SET_KEYS, SavedSettings, check_output, data_files, saved_settings
from lockstep.config.arguments import Arguments
from lockstep.errors import InputError, suggest
from lockstep.files import read_json
from lockstep.registry import require_extra
from lockstep.schema import Place
from lockstep.storage.manifest import read_manifest
from lockstep.storage.saved_model import load_network
from lockstep.tasks.kinds import needed_task
from lockstep.terminal import quiet_libraries

log = logging.getLogger(__name__)


class ExportSettings(SavedSettings):
    output: Place
    name: str | None = None
    format: Literal["transformers", "onnx"] = "transformers"
    quantize: bool = False

    def used_keys(self) -> set[str]:
        """Only `quantize` reads data, to show what int8 costs."""
        return DATA_SET_KEYS | {"data.batch_size"} if self.quantize else set()


def run(arguments: Arguments) -> int:
    settings = saved_settings(arguments, ExportSettings)
    check_output(settings.output, data_files(settings), folder=True)
    if settings.name not in (None, *settings.tasks):
        raise InputError(f"name: the model has no task {settings.name!r}. {suggest(settings.name, settings.tasks)}")
    if settings.quantize and settings.format != "onnx":
        raise InputError("quantize needs format=onnx.")
    names = [settings.name] if settings.name else list(settings.tasks)
    quiet_libraries()
    if settings.format == "onnx":
        _export_onnx(settings, names)
    else:
        _export_transformers(settings, names)
    return 0


def _check_target(folder: Path, is_export: Callable[[Path], bool], what: str) -> None:
    """Only an earlier export may be overwritten."""
    if folder.exists() and not is_export(folder) and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"output: {folder} exists and is no earlier {what}. Choose another folder.")


def _export_transformers(settings: ExportSettings, names: list[str]) -> None:
    network = load_network(settings.model_dir, settings.trust_code).float()
    for name in names:
        _check_target(settings.output / name, has_our_card, "export")
    scored = settings.model_dir.parent / "metrics.json"
    metrics = read_json(scored) if scored.is_file() else {}
    folders = {name: settings.output / name for name in names}
    export_tasks(network, folders, read_manifest(settings.model_dir)["encoder"], metrics)
    for name, folder in folders.items():
        log.info(f"Wrote {folder}")
        if limit := recipe_for(network.tasks[name]).limit:
            log.info(f"  {limit}")


def _export_onnx(settings: ExportSettings, names: list[str]) -> None:
    require_extra("onnx", "onnx", "onnxruntime", "onnxscript")
    from lockstep.addons.export.onnx.folder import export_onnx
    from lockstep.addons.export.onnx.int8_cost import show_cost

    _check_target(settings.output, is_onnx, "ONNX export")
    network = load_network(settings.model_dir, settings.trust_code)
    adopt_specs(network, settings)
    if settings.name and (joined := needed_task(network.tasks[settings.name])):
        log.info(f"{settings.name} needs the answers of {joined}, so the export holds both.")
        names = [joined, settings.name]
    graph = export_onnx(network, names, settings.model_dir, settings.output, settings.quantize)
    log.info(f"Wrote {graph}")
    if settings.quantize:
        show_cost(network, names, graph, settings)
