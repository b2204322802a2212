"""The encoder and all heads as one ONNX graph, on padded input. It needs the `onnx` extra."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import cast

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from lockstep.addons.export.decoding import silenced_libraries
from lockstep.addons.export.onnx.network import GRAPH_DATA, PICKS, output_name, vectors_name
from lockstep.errors import InputError
from lockstep.model import packing
from lockstep.model.heads import Head
from lockstep.model.network import Network

OPSET = 20
EXAMPLE_SHAPE = (3, 7)  # windows and tokens. The exporter would take a size of 1, or two equal sizes, for a rule.


class Graph(nn.Module):
    """Maps [windows, tokens], padded on the right, to the logits of each task in `names`.

    A sequence head gives [windows, outputs], and a token or span head [windows, tokens, outputs]. The logits of masked
    LM at every token would cost as much as the encoder, so it gives [picks, vocabulary] for the places in `picks`.
    After all logits come the vectors [windows, hidden size] of each task whose `confidence` needs them.
    """

    def __init__(self, network: Network, names: Sequence[str]) -> None:
        super().__init__()
        self.encoder, self.heads = network.encoder, nn.ModuleList(network.head(name) for name in names)
        self.needs_vectors = [network.tasks[name].needs_vectors for name in names]

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        picks: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        if self.encoder.family in packing.FAMILIES and not self.encoder.pretrained.first_position:
            inputs["position_ids"] = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        hidden = self.encoder.model(**inputs)[0]
        heads = cast(Sequence[Head], self.heads)
        logits = [_logits(head, hidden, attention_mask, picks) for head in heads]
        return (*logits, *(_pooled(head, hidden, attention_mask) for head in compress(heads, self.needs_vectors)))


def _logits(head: Head, hidden: Tensor, mask: Tensor, picks: Tensor | None) -> Tensor:
    if head.kind == "masked_lm":
        return head.logits(hidden.flatten(0, 1)[picks])
    if head.kind == "sequence" and head.pooling != "late":
        return head.logits(_pooled(head, hidden, mask))
    by_token = head.logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
    return _pooled(head, by_token, mask) if head.kind == "sequence" else by_token


def _pooled(head: Head, hidden: Tensor, mask: Tensor) -> Tensor:
    if head.pooling in ("mean", "late"):
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    if head.pooling == "max":
        return hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    if head.pooling == "last":
        return hidden[torch.arange(hidden.shape[0]), mask.sum(1) - 1]
    return hidden[:, 0]


def write_graph(network: Network, names: Sequence[str], path: Path) -> None:
    """Export the tasks `names` of `network`, which is in float32, in evaluation mode and not packed."""
    inputs = {
        name: torch.full(EXAMPLE_SHAPE, value)
        for name, value in {"input_ids": 1, "attention_mask": 1, "token_type_ids": 0}.items()
        if name != "token_type_ids" or network.encoder.uses_types
    }
    shapes = {name: {0: "windows", 1: "tokens"} for name in inputs}
    if any(network.tasks[name].head == "masked_lm" for name in names):
        inputs[PICKS], shapes[PICKS] = torch.arange(5), {0: "places"}
    graph = Graph(network, names).eval()
    outputs = [*map(output_name, names), *map(vectors_name, compress(names, graph.needs_vectors))]
    try:
        with silenced_libraries(), torch.no_grad():
            program = torch.onnx.export(
                graph,
                kwargs=inputs,
                dynamic_shapes=shapes,
                input_names=list(inputs),
                output_names=outputs,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise refusal(network, names, error.__cause__ or error) from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)


def refusal(network: Network, names: Sequence[str], cause: object) -> InputError:
    """Says that no true graph can be made, and names the user's own heads, which are the likeliest cause."""
    heads = {name: network.tasks[name].spec.head for name in names}
    own = [f"tasks.{name}.head ({head['_target_']})" for name, head in heads.items() if head]
    parts = " or ".join([*own, f"the {network.encoder.family} encoder"])
    reason = str(cause).strip().partition("\n")[0][:200]
    return InputError(f"format: {parts} cannot be exported to ONNX: {reason}")


def quantize(source: Path, target: Path) -> None:
    """Store the weights of the graph in `source` as int8. Activations are scaled to 8 bits as the graph runs."""
    model = onnx.load(source)
    del model.graph.value_info[:]  # the quantiser transposes some weights, and would trip over their old shapes
    is_large = source.with_name(GRAPH_DATA).exists()
    with silenced_libraries():
        # Without VNNI, x86 adds pairs of products in 16 bits. The reduced range keeps those sums from saturating.
        quantize_dynamic(model, target, per_channel=True, reduce_range=True, use_external_data_format=is_large)
