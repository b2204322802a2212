"""The shared encoder. It returns the hidden states of the tokens that a head asks for.

It runs in one of three ways, with the same result: packed end to end, padded in groups of similar length, or padded
to the longest window.
"""

import inspect
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from itertools import takewhile
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from lockstep.errors import InputError
from lockstep.internals import allow_compiled_shapes, attention_of, set_attention
from lockstep.model import onednn, packing
from lockstep.model.dropout import (
    KeyedDropout,
    Masks,
    XLNetMasks,
    checkpoint_contexts,
    current,
    replace_dropout,
    token_seeds,
)
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Batch, Example

log = logging.getLogger(__name__)

LAYERS_PER_STAGE = 3  # the ranks exchange one stage's gradients while the next stage runs backwards
MAX_COMPILED_SHAPES = 128  # buckets, in training and in evaluation; torch gives up after 8
PASS_COST = {"cpu": 64, "gpu": 4096}  # what one more padded pass costs, in tokens
FILLER_LENGTH = 16  # of the sequences that fill a pack up to its bucket
HALF_ROUNDING = 3e-2  # the relative difference in hidden states that 16-bit rounding may cause
ATTENTION_DROPOUT = ("attention_probs_dropout_prob", "attention_dropout")  # its keys in the packed families' configs

# Hands a call's `wanted` argument from the last attention block to its output layer. Each thread has its own.
_wanted: ContextVar[Tensor | None] = ContextVar("wanted", default=None)


def _note_wanted(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        _wanted.set(kwargs.get("wanted"))


def _keep_wanted(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    wanted = None if torch.compiler.is_compiling() else _wanted.get()
    if wanted is None:
        return None
    if current.masks is not None:
        current.masks.states = current.masks.states.index_select(1, wanted)
    return tuple(part.index_select(1, wanted) for part in inputs)


class _Recomputation:
    """A layer that runs again, in the backward pass, needs the same `masks` and the same kernel for attention."""

    def __init__(self, masks: AbstractContextManager[None]) -> None:
        self.masks = masks

    def __enter__(self) -> None:
        self.masks.__enter__()
        packing.WITHOUT_CUDNN.__enter__()

    def __exit__(self, *error: Any) -> None:
        packing.WITHOUT_CUDNN.__exit__(*error)
        self.masks.__exit__(*error)


def _checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    first, masks = checkpoint_contexts()
    return first, _Recomputation(masks)


def float32_rounding(device: torch.device) -> float:
    """The relative difference in hidden states that float32 may cause. TF32 rounds its products as 16 bits do."""
    return HALF_ROUNDING if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32" else 1e-4


class Runner(Protocol):
    """Another way to run an encoder, on the same weights and with the same dropout masks."""

    mode: str  # in words

    def takes(self, batch: Batch) -> bool:
        """Whether it runs this batch. If not, the encoder does."""

    def __call__(self, batch: Batch, wanted: np.ndarray) -> Tensor:
        """As `Encoder.forward`."""


class Encoder(nn.Module):
    """The base model of `pretrained`. Without a `runner`, several threads may use it at once."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.model, missing = pretrained.build(AutoModel)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler = None  # each head has its own copy
        if pretrained.weights and (missing := missing & dict(self.model.named_parameters()).keys()):
            problem = f"model.encoder: {pretrained.name!r} has no weights for {min(missing)}."
            raise InputError(f"{problem} To start from a run or its model/, use init_from.")
        replace_dropout(self.model)
        self.family = pretrained.config.model_type
        takes_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        self.uses_types = takes_types and "token_type_ids" in pretrained.tokenizer.pretrained.model_input_names
        self.kernel: str | None = None  # None runs padded
        self.runner: Runner | None = None
        self.by_length = False  # whether padded windows run in groups of similar length
        self.onednn = False  # whether packed training in float32 has oneDNN's linear layers
        self.compiled = self.graphed = self.checkpointed = False
        self.fallbacks: list[str] = []  # what it was asked for and could not do
        self.causal = any(getattr(module, "is_causal", None) is True for module in self.model.modules())
        if self.causal:
            self.model.config.use_cache = False
        self._padded_attention = attention_of(self.model.config)
        # After the last attention, no token affects another. The rest of that layer runs on the wanted ones.
        last = self._layers()[-1:]
        attention: Any = getattr(last[0], "attention", None) if last else None
        self._trims = hasattr(attention, "output") and self.family in packing.FAMILIES
        if self._trims:
            attention.register_forward_pre_hook(_note_wanted, with_kwargs=True)
            attention.output.register_forward_pre_hook(_keep_wanted)

    def __getstate__(self) -> dict[str, Any]:
        """A runner belongs to these weights and this process, so a copy goes without."""
        return super().__getstate__() | {"runner": None}

    def _layers(self) -> list[nn.Module]:
        stack = getattr(self.model, "encoder", None) or getattr(self.model, "transformer", None)
        return list(getattr(stack, "layer", None) or getattr(self.model, "layers", []))

    def forward(self, batch: Batch, wanted: np.ndarray) -> Tensor:
        """[len(wanted), hidden size], where `wanted` holds places in `batch.ids`."""
        if self.runner and self.runner.takes(batch):
            return self.runner(batch, wanted)
        if self.kernel:
            return self._packed(batch, wanted, self.kernel)
        cost = PASS_COST["cpu" if batch.device.type == "cpu" else "gpu"]
        return self._padded(batch, wanted, packing.similar_lengths(batch.lengths, cost, 1) if self.by_length else ())

    def _inputs(self, batch: Batch, ids: np.ndarray, types: np.ndarray, places: np.ndarray) -> dict[str, Any]:
        inputs = {"input_ids": ids}
        if self.uses_types:
            inputs["token_type_ids"] = types
        if self.family in packing.FAMILIES:
            inputs["position_ids"] = self.pretrained.position_ids(ids, places)
        return {name: batch.tensor(values) for name, values in inputs.items()}

    def _padded(self, batch: Batch, wanted: np.ndarray, groups: Sequence[Sequence[int]] = ()) -> Tensor:
        """One pass for each group of windows, or else one for all."""
        seeds = token_seeds(batch, "encoder") if self.training else None
        states: list[Tensor] = []
        rows = np.empty_like(batch.ids)  # each token's row in the joined `states`
        for windows in map(sorted, groups or [range(len(batch.lengths))]):
            places = np.tile(np.arange(batch.lengths[windows].max()), (len(windows), 1))
            real = places < batch.lengths[windows, None]
            tokens = np.where(real, batch.starts[windows, None] + places, 0)
            ids = np.where(real, batch.ids[tokens], self.pretrained.tokenizer.pretrained.pad_token_id or 0)
            inputs, masks = self._inputs(batch, ids, batch.types[tokens] * real, places), None
            if seeds is not None:
                masks = (XLNetMasks if self.family == "xlnet" else Masks)(
                    batch.tensor(np.where(real, seeds[tokens], 1))
                )
            rows[tokens[real]] = sum(map(len, states)) + np.flatnonzero(real)
            with KeyedDropout(masks), packing.WITHOUT_CUDNN:
                states.append(self.model(**inputs, attention_mask=batch.tensor(real, torch.long))[0].flatten(0, 1))
        return torch.cat(states).index_select(0, batch.tensor(rows[wanted]))

    def _packed(self, batch: Batch, wanted: np.ndarray, kernel: str) -> Tensor:
        with_onednn = self.onednn and self.training and not torch.is_autocast_enabled("cpu")
        spare = -len(batch.ids) % onednn.ROWS if with_onednn else 0
        if self.compiled:
            spare = packing.bucket(len(batch.ids)) - len(batch.ids)
        lengths = np.concatenate([batch.lengths, np.diff([*range(0, spare, FILLER_LENGTH), spare])]).astype(int)
        ids, types = np.pad(batch.ids, (0, spare)), np.pad(batch.types, (0, spare))
        places = np.arange(len(ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        index = batch.tensor(wanted)
        trimmed = self._trims and not self.compiled and len(wanted) > 0
        inputs = self._inputs(batch, ids[None], types[None], places[None])
        pack = packing.KERNELS[kernel](batch, lengths)
        masks = Masks(batch.tensor(np.pad(token_seeds(batch, "encoder"), (0, spare))[None])) if self.training else None
        if self.graphed:  # or torch would take each layer for a new pass, and free the layer's input
            torch.compiler.cudagraph_mark_step_begin()
        linears = onednn.OneDnnLinears() if with_onednn else nullcontext()
        with KeyedDropout(masks, functions=False), linears, packing.WITHOUT_CUDNN:
            hidden = self.model(**inputs, pack=pack, wanted=index if trimmed else None)[0].squeeze(0)
        return hidden if trimmed else hidden.index_select(0, index)

    def pack(self, kernel: str = "grouped", compile_mode: str | None = None) -> None:
        """Stop computing padding, in the fastest way that passes a trial against padded input.

        A failed flash kernel falls back to the grouped one, and that to padded groups of similar length.

        Args:
            kernel: The attention kernel, a key of `packing.KERNELS`.
            compile_mode: A mode of `torch.compile` for the layers. Once they are compiled, further calls do nothing.
        """
        if self.compiled or (kernel, compile_mode) == (self.kernel, None):
            return
        self.kernel, self.by_length, self.fallbacks = None, True, []
        if self.family in packing.FAMILIES:
            self._try_kernels(kernel, compiling=compile_mode is not None)
        if not self.kernel and (compile_mode or kernel != "grouped"):
            key = "model.compile" if compile_mode else "model.attention"
            self.fallbacks.append(f"{key} has no effect, since this encoder ({self.family}) is not packed")
        for fallback in self.fallbacks:
            log.warning(f"{fallback}. The encoder runs {self.mode}.")
        if not (self.kernel or self.fallbacks):
            log.info(f"This encoder runs {self.mode}: the {self.family} family cannot be packed.")
        if self.kernel and compile_mode:
            self._compile_layers(compile_mode)

    def use_onednn_if_faster(self) -> None:
        """Call it after `pack`. A compiled or recomputed layer would run outside the context that switches to it."""
        is_plain = bool(self.kernel) and not (self.compiled or self.checkpointed)
        self.onednn = is_plain and onednn.suits(next(self.parameters()), self.model.config.hidden_size)

    def _try_kernels(self, wanted: str, compiling: bool) -> None:
        for kernel in dict.fromkeys([wanted, "grouped"]):
            fault = self._packing_fault(kernel, compiling)
            if fault is None:
                self.kernel = kernel
                return
            self.fallbacks.append(f"Packed input failed its trial with {kernel} attention: {fault}")

    def _compile_layers(self, mode: str) -> None:
        self.compiled, self.graphed = True, mode == "reduce-overhead"
        allow_compiled_shapes(MAX_COMPILED_SHAPES)
        for layer in self._layers() or [self.model.encoder]:
            layer.compile(mode=mode, dynamic=False if self.graphed else None)

    @property
    def mode(self) -> str:
        """How it runs, in words."""
        if self.runner:
            return self.runner.mode
        if self.kernel:
            return f"packed, with {self.kernel} attention" + (" and compiled layers" if self.compiled else "")
        return "padded, in groups of similar length" if self.by_length else "padded"

    def _trial_examples(self) -> list[Example]:
        """Three short examples of different lengths."""
        tokenizer = self.pretrained.tokenizer
        ids = [token % len(tokenizer.pretrained) for token in range(1005, 1013)]
        windows = [tokenizer.window(ids[:1]), tokenizer.window(ids[1:3], ids[3:5]), tokenizer.window(ids[5:])]
        return [replace(Example.of([window]), key=key) for key, window in enumerate(windows, 1)]

    @torch.no_grad()
    def _packing_fault(self, kernel: str, compiling: bool) -> str | None:
        """Why `kernel` does not give what padding gives. If it does, the model is left set up for packed input."""
        batch, config, training = Batch(self._trial_examples()).to(self.model.device), self.model.config, self.training
        wanted, half, fault = np.arange(1, len(batch.ids)), kernel == "flash", None
        self.eval()
        try:
            with torch.autocast(batch.device.type, torch.bfloat16, enabled=half):
                set_attention(config, self._padded_attention)
                padded = self._padded(batch, wanted)
                set_attention(config, packing.UNCOMPILED_ATTENTION if compiling else packing.ATTENTION)
                packed = self._packed(batch, wanted, kernel)
            limit = HALF_ROUNDING if half else float32_rounding(batch.device)
            if not (packed - padded).norm() <= limit * padded.norm():
                fault = "the hidden states differ"
        except (AssertionError, RuntimeError, TypeError) as error:
            fault = str(error).partition("\n")[0][:160].rstrip(".") or type(error).__name__
        if fault:
            set_attention(config, self._padded_attention)
        self.train(training)
        return fault

    def keyed_dropout_gap(self) -> str | None:
        """Why some dropout masks depend on the layout, or None if all are keyed by example. Call it after `pack`."""
        config = self.model.config
        if self.runner:
            return None
        if self.kernel == "flash" and any(getattr(config, key, 0) for key in ATTENTION_DROPOUT):
            return "the flash kernel draws its own masks for attention dropout (model.attention=grouped does not)"
        if self.kernel or self._padded_masks_are_keyed():
            return None
        if self.family in ("deberta", "deberta-v2"):
            return "DeBERTa draws one mask per micro-batch for its relative position embeddings"
        return f"the {self.family} family has dropout that could not be keyed by example"

    @torch.no_grad()
    def _padded_masks_are_keyed(self) -> bool:
        """Whether a batch in training mode gives the same hidden states twice, and one example at a time."""
        examples, device, training = self._trial_examples(), self.model.device, self.training
        batches = [Batch(part).to(device) for part in (examples, examples, *([example] for example in examples))]
        self.train()
        try:
            with torch.random.fork_rng(devices=[]):
                first, second, *alone = (self._padded(batch, np.arange(len(batch.ids))) for batch in batches)
        except RuntimeError:  # families that pool tokens cannot take such short input
            return False
        finally:
            self.train(training)
        return torch.equal(first, second) and bool((torch.cat(alone) - first).norm() <= HALF_ROUNDING * first.norm())

    def freeze(self, layers: bool | int) -> None:
        """True freezes the whole encoder. A number freezes the embeddings and that many of the lower layers."""
        if isinstance(layers, bool):
            self.requires_grad_(not layers)
            return
        depth, layer_of = self.model.config.num_hidden_layers, self.layer_numbers()
        if not layer_of:
            raise InputError(f"model.freeze: the {self.family} family shares its layers. Use true or false.")
        if not 0 <= layers <= depth:
            raise InputError(f"model.freeze is {layers}, and the encoder has {depth} layers.")
        for parameter, layer in layer_of.items():
            if layer <= layers:
                parameter.requires_grad_(False)

    def layer_numbers(self) -> dict[nn.Parameter, int]:
        """The layer of each parameter, counted from 1. The embeddings have 0. What follows the last layer is left out.

        It is empty if the layers share their weights, as ALBERT's do.
        """
        depth = self.model.config.num_hidden_layers
        stacks = [each for each in self.modules() if isinstance(each, nn.ModuleList) and len(each) == depth]
        if not stacks or self.family == "albert":
            return {}
        first = next(stacks[0].parameters())
        numbers = dict.fromkeys(takewhile(lambda each: each is not first, self.parameters()), 0)
        for stack in stacks:
            for number, layer in enumerate(stack, 1):
                numbers |= dict.fromkeys(layer.parameters(), number)
        return numbers

    def checkpoint_gradients(self) -> None:
        """Recompute each layer during the backward pass, to save memory."""
        if not self.model.supports_gradient_checkpointing:
            raise InputError(f"model.gradient_checkpointing: the {self.family} family does not have it.")
        self.checkpointed = True
        self.model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": _checkpoint_contexts})
        self.model.disable_input_require_grads()  # only reentrant checkpoints need that hook, and it cannot be pickled
