"""The folder of an ONNX export: `model.onnx`, the tokenizer, and `tasks.json` with the labels and calibration."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lockstep.addons.export.decoding import decoded, trial_batch
from lockstep.addons.export.onnx.graph import quantize, refusal, write_graph
from lockstep.addons.export.onnx.network import GRAPH_DATA, PARAMETERS, OnnxNetwork, checksums, write_parameters
from lockstep.addons.export.staging import staged
from lockstep.addons.saved_runs.folders import GRAPH
from lockstep.errors import InputError
from lockstep.files import write_json
from lockstep.model.inference import infer
from lockstep.model.network import Network
from lockstep.storage.manifest import MANIFEST, read_manifest
from lockstep.storage.saved_model import saved_facts, write_task_states
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example

TRIAL_TOKENS = 2048  # at most, since a graph's attention needs memory by the square of the length
TRIAL_TOLERANCE = 1e-3  # relative and absolute. Rounding stays far below it, and a wrong graph far above.
INT8_TOLERANCE = 10.0  # it catches only a broken graph. What int8 costs is measured on validation data.


def export_onnx(network: Network, names: Sequence[str], source: Path, folder: Path, quantized: bool = False) -> Path:
    """Write one graph for the tasks `names`, and return its path. `folder` changes only after it has passed a trial.

    `network` came from the folder `source`, is in evaluation mode and is not packed. It is converted to float32.
    """
    manifest, pretrained = read_manifest(source), network.float().encoder.pretrained
    with staged(folder, outdated=[GRAPH_DATA, PARAMETERS, "class_vectors.safetensors"]) as ready:
        with tempfile.TemporaryDirectory(dir=ready) as scratch:
            graph = Path(scratch if quantized else ready, GRAPH)
            write_graph(network, names, graph)
            _try_graph(network, names, graph, TRIAL_TOLERANCE)
            if quantized:
                quantize(graph, ready / GRAPH)
                _try_graph(network, names, ready / GRAPH, INT8_TOLERANCE)
        pretrained.config.save_pretrained(ready)
        pretrained.tokenizer.pretrained.save_pretrained(ready)
        exported = {name: network.tasks[name] for name in names}
        write_task_states(exported, ready)
        write_parameters(exported, ready)
        facts = {"quantized": quantized, "step": (saved_facts(source) or {}).get("step"), **checksums(ready)}
        tasks = {name: manifest["tasks"][name] for name in names}
        write_json(ready / MANIFEST, manifest | {"tasks": tasks, "onnx": facts})
        _try_results(network, OnnxNetwork.load(ready), INT8_TOLERANCE if quantized else TRIAL_TOLERANCE)
    return folder / GRAPH


def _try_results(network: Network, exported: OnnxNetwork, tolerance: float) -> None:
    """`exported` was opened from its folder, as users will open it. So its tasks know only what the folder holds."""
    for name, task in exported.tasks.items():
        batch, original = trial_batch(task), trial_batch(network.tasks[name])
        if batch is None or original is None:
            continue
        (wanted,) = infer(network, [(name, original)], "32-true", None)
        try:
            (output,) = infer(exported, [(name, batch)], "32-true", None)
            results = decoded(task, output, batch)
        except Exception as error:  # the user's kind may raise anything
            raise _undecodable(task, f"fails ({error!r:.200})") from None
        same_logits = _close(output.logits, wanted.logits, tolerance)
        if not (same_logits and results == decoded(network.tasks[name], output, batch)):
            raise _undecodable(task, "gives other results than the model")


def _undecodable(task: Task, problem: str) -> InputError:
    return InputError(
        f"{task.name} cannot be exported, and nothing was written: the export {problem}. "
        f"If the kind {task.spec.kind} decodes with weights, they must come from its `new_parameters`."
    )


def _close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    return found.shape == wanted.shape and found.allclose(wanted, tolerance, tolerance)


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
                if not _close(own, right, tolerance):
                    raise refusal(network, [name], f"the graph gives other logits for {name}.")
