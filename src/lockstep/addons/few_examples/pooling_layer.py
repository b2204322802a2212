"""A `PrototypeHead` in the weights of BERT's own classifier, which reads only the first token.

One more layer brings the sentence vector there. Its attention is even, and so takes the mean of the tokens, which it
makes so large that the residual no longer counts. Its LayerNorm gives that vector a fixed length. The dense layer
of the classifier passes it on, so small that tanh is linear.
"""

import math
from typing import Any

import torch
from torch import Tensor

GAIN = 2.0**8  # a power of two is exact, and this one keeps all values within float16
OUTPUT_LAYERS = {"bert": ("bert.pooler.dense", "classifier")}
ROBERTAS = ("classifier.dense", "classifier.out_proj")


def with_pooling_layer(model: Any, weights: dict[str, Tensor], pooling: str) -> dict[str, Tensor]:
    """The state of `model`, which has one layer more than the encoder, from the `weights` of encoder and head."""
    size, layers = model.config.hidden_size, model.config.num_hidden_layers
    before, added = (f"{model.base_model_prefix}.encoder.layer.{number}." for number in (layers - 2, layers - 1))
    dense, output = OUTPUT_LAYERS.get(model.config.model_type, ROBERTAS)
    state = {key: weights.get(key, torch.zeros_like(value)) for key, value in model.state_dict().items()}
    for norm in ("attention.output.LayerNorm", "output.LayerNorm"):
        state[f"{added}{norm}.weight"] = torch.ones(size)
    if pooling == "mean":
        for part in ("weight", "bias"):
            state[f"{before}output.LayerNorm.{part}"] = state[f"{before}output.LayerNorm.{part}"] / GAIN
        for linear in ("attention.self.value", "attention.output.dense"):
            state[f"{added}{linear}.weight"] = torch.eye(size) * GAIN
    state[f"{dense}.weight"] = torch.eye(size) / GAIN
    state[f"{output}.weight"] = weights["output.weight"] * GAIN / math.sqrt(size)
    state[f"{output}.bias"] = weights["output.bias"]
    return state
