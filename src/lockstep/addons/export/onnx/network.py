"""An ONNX export, run by onnxruntime on the CPU. It takes the place of `Network` outside training."""

import hashlib
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from lockstep.addons.saved_runs.folders import GRAPH
from lockstep.errors import InputError
from lockstep.model.heads import HeadOutput
from lockstep.model.packing import similar_lengths
from lockstep.registry import require_extra
from lockstep.storage.manifest import check_imports, import_paths, read_manifest
from lockstep.storage.saved_model import load_description
from lockstep.tasks.base import Task
from lockstep.tasks.batch import TEXT_HEADS, Batch

GRAPH_DATA = f"{GRAPH}.data"  # the weights of a graph of over 2 GB
PARAMETERS = "parameters.safetensors"  # those of the kinds, which `decode` reads, as "task/name"
CHECKSUM_KEYS = {GRAPH: "sha256", GRAPH_DATA: "data_sha256", PARAMETERS: "parameters_sha256"}  # in the manifest
PICKS = "picks"  # the input of masked LM: places in the flattened [windows, tokens]


def output_name(task: str) -> str:
    return f"{task}_logits"


def vectors_name(task: str) -> str:
    return f"{task}_vectors"


def write_parameters(tasks: Mapping[str, Task], folder: Path) -> None:
    """Write the kinds' own parameters, if they have any."""
    learnt = {f"{name}/{key}": each for name, task in tasks.items() for key, each in task.parameters.items()}
    if learnt:
        save_file({key: each.detach().contiguous() for key, each in learnt.items()}, folder / PARAMETERS)


def checksums(folder: Path) -> dict[str, str]:
    """Those of the graph's files, by their keys in the manifest."""
    found = {}
    for name, key in CHECKSUM_KEYS.items():
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                found[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


class OnnxNetwork:
    """Several threads may use it at once. Each call uses as many threads as torch has.

    A `quantized` graph scales its activations by the largest in its whole input. So each window then runs alone, and no
    answer depends on the other inputs in a batch.
    """

    device = torch.device("cpu")

    def __init__(self, graph: Path, tasks: Mapping[str, Task], quantized: bool = False) -> None:
        require_extra("onnx", "onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.tasks, self.quantized = dict(tasks), quantized
        self._inputs = [each.name for each in self.session.get_inputs()]
        self._pad = next(iter(tasks.values())).tokenizer.pretrained.pad_token_id or 0

    @classmethod
    def load(cls, folder: Path, trust_code: bool = False) -> "OnnxNetwork":
        """Open a folder that `export format=onnx` wrote. With `trust_code`, its kinds may be modules inside it."""
        manifest = read_manifest(folder)
        check_imports(import_paths(manifest), folder, trust_code)
        facts, found = manifest.get("onnx", {}), checksums(folder)
        for name, key in CHECKSUM_KEYS.items():
            if (name == GRAPH or key in facts) and facts.get(key) != found.get(key):
                raise InputError(f"{folder / name} is damaged, or has changed since its export. Export it again.")
        _, tasks = load_description(folder)
        saved = load_file(folder / PARAMETERS) if CHECKSUM_KEYS[PARAMETERS] in facts else {}
        for name, task in tasks.items():
            task.parameters = {key.partition("/")[2]: saved[key] for key in saved if key.startswith(f"{name}/")}
        return cls(folder / GRAPH, tasks, facts["quantized"])

    def forward_each(self, batches: Sequence[tuple[str, Batch]], with_vectors: Container[str] = ()) -> list[HeadOutput]:
        """The outputs that `Network.forward_each` gives."""
        lengths = batches[0][1].lengths
        groups = [[window] for window in range(len(lengths))] if self.quantized else similar_lengths(lengths)
        by_window: dict[int, Sequence[np.ndarray]] = {}
        for group in groups:
            by_window.update(zip(group, zip(*self._run(batches, group, with_vectors), strict=True), strict=True))
        in_order = (by_window[window] for window in range(len(lengths)))
        arrays = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*in_order, strict=True))
        return [HeadOutput(next(arrays), next(arrays) if name in with_vectors else None) for name, _ in batches]

    def _run(
        self, batches: Sequence[tuple[str, Batch]], windows: list[int], with_vectors: Container[str]
    ) -> list[list[np.ndarray]]:
        """For each batch, the rows of logits of each of these windows, and then any vectors."""
        first = batches[0][1]
        starts, lengths = first.starts[windows], first.lengths[windows]
        columns = np.arange(lengths.max())
        real = columns < lengths[:, None]
        places = np.where(real, starts[:, None] + columns, 0)
        heads = [self.tasks[name].head for name, _ in batches]
        picks = [
            [] if head in TEXT_HEADS else _picks_by_window(batch.picks, starts, lengths, len(columns))
            for head, (_, batch) in zip(heads, batches, strict=True)
        ]
        masked = [part for head, parts in zip(heads, picks, strict=True) if head == "masked_lm" for part in parts]
        inputs = {
            "input_ids": np.where(real, first.ids[places], self._pad),
            "attention_mask": real.astype(np.int64),
            "token_type_ids": first.types[places] * real,
            PICKS: np.unique(np.concatenate([[0], *masked])),  # never empty, which some operators refuse
        }
        names = [output_name(name) for name, _ in batches]
        names += [vectors_name(name) for name, _ in batches if name in with_vectors]
        outputs = dict(zip(names, self.session.run(names, {name: inputs[name] for name in self._inputs}), strict=True))
        results = []
        for (name, _), head, parts in zip(batches, heads, picks, strict=True):
            logits = outputs[output_name(name)]
            if head == "masked_lm":
                parts = [np.searchsorted(inputs[PICKS], part) for part in parts]
            rows = logits.reshape(-1, logits.shape[-1])
            results.append(list(rows[:, None]) if head in TEXT_HEADS else [rows[part] for part in parts])
            if name in with_vectors:
                results.append(list(outputs[vectors_name(name)][:, None]))
        return results


def _picks_by_window(picks: np.ndarray, starts: np.ndarray, lengths: np.ndarray, width: int) -> list[np.ndarray]:
    """Each window's picks, as places in the flattened [windows, width]."""
    return [
        picks[(start <= picks) & (picks < start + length)] - start + row * width
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True))
    ]
