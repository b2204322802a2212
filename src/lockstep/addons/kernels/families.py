"""Where each encoder family keeps the modules that the kernels stand in for. It does not import Triton."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from lockstep.internals import has_output_hooks

FAMILIES = ("bert", "roberta", "xlm-roberta", "distilbert", "electra")
MAX_HEAD_SIZE = 128


class EmbeddingModules(NamedTuple):
    words: nn.Embedding
    types: nn.Embedding | None
    positions: nn.Embedding
    norm: nn.LayerNorm
    dropout: float
    projection: nn.Linear | None  # ELECTRA's embeddings may be narrower than its layers


class LayerModules(NamedTuple):
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_dropout: float
    mix: nn.Linear
    mix_dropout: float
    mix_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear
    down_dropout: float
    down_norm: nn.LayerNorm


def embedding_modules(model: Any) -> EmbeddingModules:
    own = model.embeddings
    return EmbeddingModules(
        words=own.word_embeddings,
        types=getattr(own, "token_type_embeddings", None),
        positions=own.position_embeddings,
        norm=own.LayerNorm,
        dropout=own.dropout.p,
        projection=getattr(model, "embeddings_project", None),
    )


def layer_modules(model: Any) -> list[LayerModules]:
    if model.config.model_type == "distilbert":
        return [_distilbert_layer(layer) for layer in model.transformer.layer]
    return [_bert_layer(layer) for layer in model.encoder.layer]


def _bert_layer(layer: Any) -> LayerModules:
    attention, mixed = layer.attention.self, layer.attention.output
    return LayerModules(
        query=attention.query,
        key=attention.key,
        value=attention.value,
        attention_dropout=attention.dropout.p,
        mix=mixed.dense,
        mix_dropout=mixed.dropout.p,
        mix_norm=mixed.LayerNorm,
        up=layer.intermediate.dense,
        down=layer.output.dense,
        down_dropout=layer.output.dropout.p,
        down_norm=layer.output.LayerNorm,
    )


def _distilbert_layer(layer: Any) -> LayerModules:
    return LayerModules(
        query=layer.attention.q_lin,
        key=layer.attention.k_lin,
        value=layer.attention.v_lin,
        attention_dropout=layer.attention.dropout.p,
        mix=layer.attention.out_lin,
        mix_dropout=0.0,
        mix_norm=layer.sa_layer_norm,
        up=layer.ffn.lin1,
        down=layer.ffn.lin2,
        down_dropout=layer.ffn.dropout.p,
        down_norm=layer.output_layer_norm,
    )


def _parameters_of(modules: tuple[object, ...]) -> list[nn.Parameter]:
    return [parameter for each in modules if isinstance(each, nn.Module) for parameter in each.parameters()]


def uncovered(model: Any) -> Iterator[str]:
    """What the kernels do not cover in this `transformers` model."""
    config = model.config
    if config.model_type not in FAMILIES:
        yield f"the {config.model_type} family"
        return
    if getattr(config, "is_decoder", False):
        yield "a decoder"
    activation = config.activation if config.model_type == "distilbert" else config.hidden_act
    if activation != "gelu":
        yield f"the activation {activation}"
    if config.hidden_size % 8 or config.hidden_size // config.num_attention_heads > MAX_HEAD_SIZE:
        yield f"{config.num_attention_heads} heads in a width of {config.hidden_size}"
    layers = layer_modules(model)
    if any(type(layer.query) is not nn.Linear for layer in layers):
        yield "the adapters of model.lora"
    if any(map(has_output_hooks, model.modules())):
        yield "hooks on the encoder's modules, which they would never call"
    learning = [
        {parameter.requires_grad for parameter in _parameters_of(modules)}
        for modules in (embedding_modules(model), *layers)
    ]
    frozen = learning.count({False})
    if any(each != {True} for each in learning[frozen:]):
        yield "frozen weights other than those of model.freeze"
