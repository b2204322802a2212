"""Write a model that runs without Lockstep.

  lockstep export run_dir=R output=DIR [name=TASK]
  lockstep export run_dir=R output=DIR format=onnx [quantize=true] [name=TASK]

The first writes one folder per task that plain `transformers` loads. The second writes one ONNX graph with all
heads, which `predict`, `evaluate`, `serve` and `lockstep.load` open too. `quantize` stores its weights as int8,
and prints what that costs each task on its validation data.
"""

import logging
from typing import Literal

from lockstep.commands.saved import DATA_SET_KEYS, SavedSettings, check_output, data_files, saved_settings
from lockstep.config.arguments import Arguments
from lockstep.errors import InputError, suggest
from lockstep.files import read_json
from lockstep.imports import require_extra
from lockstep.settings import Place
from lockstep.storage.manifest import read_manifest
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
    (_export_onnx if settings.format == "onnx" else _export_transformers)(settings, names)
    return 0


def _export_transformers(settings: ExportSettings, names: list[str]) -> None:
    from lockstep.export.huggingface import check_exportable, check_target, export_task
    from lockstep.storage.saved_model import load_network

    quiet_libraries()
    network = load_network(settings.model_dir, settings.trust_code)
    for name in names:
        check_target(settings.output / name)
        check_exportable(network, name)
    scored = settings.model_dir.parent / "metrics.json"
    metrics = read_json(scored) if scored.is_file() else {}
    for name in names:
        export_task(network, name, settings.output / name, read_manifest(settings.model_dir)["encoder"], metrics)
        log.info(f"Wrote {settings.output / name}")


def _export_onnx(settings: ExportSettings, names: list[str]) -> None:
    require_extra("onnx", "onnx", "onnxruntime", "onnxscript")
    from lockstep.commands.inference import adopt_specs
    from lockstep.export.onnx.folder import check_target, export_onnx
    from lockstep.export.onnx.int8_cost import show_cost
    from lockstep.export.onnx.network import OnnxNetwork
    from lockstep.storage.manifest import GRAPH
    from lockstep.storage.saved_model import load_network

    quiet_libraries()
    check_target(settings.output)
    network = load_network(settings.model_dir, settings.trust_code)
    adopt_specs(network, settings)
    export_onnx(network, names, settings.model_dir, settings.output, settings.quantize)
    graph = settings.output / GRAPH
    log.info(f"Wrote {graph}")
    if settings.quantize:
        from lockstep.data.cache import Cache
        from lockstep.data.prepare import Preparer

        network.encoder.pack()
        quantized = OnnxNetwork(graph, {name: network.tasks[name] for name in names}, quantized=True)
        preparer = Preparer(settings.data.root, Cache(settings.data.cache_dir), settings.seed)
        show_cost(network, quantized, preparer, settings.data.batch_size)
