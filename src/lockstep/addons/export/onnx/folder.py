"""The folder of an ONNX export: `model.onnx`, the tokenizer, and `tasks.json` with the labels and calibration."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from lockstep.addons.export.onnx.graph import quantize, refusal, write_graph
from lockstep.addons.export.onnx.network import GRAPH_DATA, OnnxNetwork, checksums
from lockstep.addons.export.staging import staged
from lockstep.addons.saved_runs.folders import GRAPH
from lockstep.files import write_json
from lockstep.model.network import Network
from lockstep.storage.manifest import MANIFEST, read_manifest
from lockstep.storage.saved_model import saved_facts, write_task_states
from lockstep.tasks.batch import Batch, Example

TRIAL_TOKENS = 2048  # at most, since a graph's attention needs memory by the square of the length
TRIAL_TOLERANCE = 1e-3  # relative and absolute. Rounding stays far below it, and a wrong graph far above.
INT8_TOLERANCE = 10.0  # it catches only a broken graph. What int8 costs is measured on validation data.


def export_onnx(network: Network, names: Sequence[str], source: Path, folder: Path, quantized: bool = False) -> Path:
    """Write one graph for the tasks `names`, and return its path. `folder` changes only after it has passed a trial.

    `network` came from the folder `source`, is in evaluation mode and is not packed. It is converted to float32.
    """
    manifest, pretrained = read_manifest(source), network.float().encoder.pretrained
    with staged(folder, outdated=[GRAPH_DATA, "class_vectors.safetensors"]) as ready:
        with tempfile.TemporaryDirectory(dir=ready) as scratch:
            graph = Path(scratch if quantized else ready, GRAPH)
            write_graph(network, names, graph)
            _try_graph(network, names, graph, TRIAL_TOLERANCE)
            if quantized:
                quantize(graph, ready / GRAPH)
                _try_graph(network, names, ready / GRAPH, INT8_TOLERANCE)
        pretrained.config.save_pretrained(ready)
        pretrained.tokenizer.pretrained.save_pretrained(ready)
        write_task_states({name: network.tasks[name] for name in names}, ready)
        facts = {"quantized": quantized, "step": (saved_facts(source) or {}).get("step"), **checksums(ready)}
        tasks = {name: manifest["tasks"][name] for name in names}
        write_json(ready / MANIFEST, manifest | {"tasks": tasks, "onnx": facts})
    return folder / GRAPH


@torch.no_grad()
def _try_graph(network: Network, names: Sequence[str], graph: Path, tolerance: float) -> None:
    """The exporter follows one path through the code. This checks that the path also holds for other shapes."""
    tokenizer = network.encoder.pretrained.tokenizer
    longest = min(max(network.tasks[name].max_length for name in names), TRIAL_TOKENS)
    room = longest - tokenizer.special_tokens(1)
    ids = [token % len(tokenizer.pretrained) for token in range(1005, 1005 + room)]
    trials = []
    for lengths in ([room], [2, 9, 1, 5]):
        windows = [tokenizer.window(ids[:length], picks=range(min(length, room, 9))) for length in lengths]
        trials.append([(name, Batch([Example.of([window]) for window in windows])) for name in names])
    with_vectors = [name for name in names if network.tasks[name].needs_vectors]
    try:
        exported = OnnxNetwork(graph, network.tasks)
        found = [exported.forward_each(batches, with_vectors) for batches in trials]
    except Exception as error:  # onnxruntime's errors have no base class
        raise refusal(network, names, error) from None
    for batches, outputs in zip(trials, found, strict=True):
        for name, output, wanted in zip(names, outputs, network.forward_each(batches, with_vectors), strict=True):
            for own, right in zip(output, wanted, strict=True):
                if own is None or right is None:  # no vectors
                    continue
                if own.shape != right.shape or not own.allclose(right, tolerance, tolerance):
                    raise refusal(network, [name], f"the graph gives other logits for {name}.")
