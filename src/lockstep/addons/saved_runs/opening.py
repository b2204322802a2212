"""Open a saved model or an export. `lockstep.load` uses this, so it imports no Lightning."""

import logging
from os import PathLike

from lockstep import registry
from lockstep.addons.saved_runs.folders import find_model_or_export, is_onnx
from lockstep.errors import InputError
from lockstep.model.inference import AnyNetwork
from lockstep.storage.saved_model import load_network

log = logging.getLogger(__name__)


def open_network(path: str | PathLike[str], trust_code: bool = False) -> AnyNetwork:
    """The network of a run, a `model/` folder or an ONNX export, on the CPU."""
    network: AnyNetwork
    if not is_onnx(folder := find_model_or_export(path)):
        network = load_network(path, trust_code)
    elif "export" in registry.addons():
        from lockstep.addons.export.onnx.network import OnnxNetwork

        network = OnnxNetwork.load(folder, trust_code)
    else:
        raise InputError(f"{path} is an ONNX export, which takes the add-on export. Give the run that it came from.")
    if "confidence" in registry.addons():
        from lockstep.addons.confidence.calibration import lacks_threshold

        for task in filter(lacks_threshold, network.tasks.values()):
            log.warning(f"{task.name} will not abstain. Its threshold is fitted when a run ends, and {path} is older.")
    return network
