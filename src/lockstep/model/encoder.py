"""The shared encoder. Packed or padded, it returns the hidden states of the tokens that a head asks for."""

import inspect
import logging
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from lockstep.errors import InputError
from lockstep.model import packing
from lockstep.model.dropout import KeyedDropout, checkpoint_contexts, current, replace_dropout
from lockstep.model.masks import Masks, XLNetMasks, token_seeds
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Batch, Example

log = logging.getLogger(__name__)

MAX_COMPILED_SHAPES = 128  # buckets, in training and in evaluation; torch gives up after 8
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


class Encoder(nn.Module):
    """The base model of `pretrained`. It keeps no state of a call, so several threads may use it at once."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.model, missing = pretrained.build(AutoModel)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler = None  # each head has its own copy
        if pretrained.weights and (missing := missing & dict(self.model.named_parameters()).keys()):
            raise InputError(f"model.encoder: {pretrained.name!r} has no weights for {min(missing)}.")
        replace_dropout(self.model)
        self.family = pretrained.config.model_type
        takes_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        self.uses_types = takes_types and "token_type_ids" in pretrained.tokenizer.pretrained.model_input_names
        self.kernel: str | None = None  # None runs padded
        self.compiled = False
        self._padded_attention = self.model.config._attn_implementation
        # After the last attention, no token affects another. The rest of that layer runs on the wanted ones.
        last = self._layers()[-1:]
        attention: Any = getattr(last[0], "attention", None) if last else None
        self._trims = hasattr(attention, "output") and self.family in packing.FAMILIES
        if self._trims:
            attention.register_forward_pre_hook(_note_wanted, with_kwargs=True)
            attention.output.register_forward_pre_hook(_keep_wanted)

    def _layers(self) -> list[nn.Module]:
        stack = getattr(self.model, "encoder", None) or getattr(self.model, "transformer", None)
        return list(getattr(stack, "layer", []))

    def forward(self, batch: Batch, wanted: np.ndarray) -> Tensor:
        """[len(wanted), hidden size], where `wanted` holds places in `batch.ids`."""
        return self._packed(batch, wanted, self.kernel) if self.kernel else self._padded(batch, wanted)

    def _inputs(self, batch: Batch, ids: np.ndarray, types: np.ndarray, places: np.ndarray) -> dict[str, Any]:
        inputs = {"input_ids": ids}
        if self.uses_types:
            inputs["token_type_ids"] = types
        if self.family in packing.FAMILIES:
            inputs["position_ids"] = places + self.pretrained.first_position
        return {name: batch.tensor(values) for name, values in inputs.items()}

    def _padded(self, batch: Batch, wanted: np.ndarray) -> Tensor:
        places = np.tile(np.arange(batch.lengths.max()), (len(batch.lengths), 1))
        real = places < batch.lengths[:, None]
        ids = np.full_like(places, self.pretrained.tokenizer.pretrained.pad_token_id or 0)
        types = np.zeros_like(places)
        ids[real], types[real] = batch.ids, batch.types
        inputs, masks = self._inputs(batch, ids, types, places), None
        if self.training:
            seeds = np.ones_like(places)
            seeds[real] = token_seeds(batch, "encoder")
            masks = (XLNetMasks if self.family == "xlnet" else Masks)(batch.tensor(seeds))
        with KeyedDropout(masks):
            hidden = self.model(**inputs, attention_mask=batch.tensor(real, torch.long))[0]
        return hidden.flatten(0, 1).index_select(0, batch.tensor(np.flatnonzero(real)[wanted]))

    def _packed(self, batch: Batch, wanted: np.ndarray, kernel: str) -> Tensor:
        spare = packing.bucket(len(batch.ids)) - len(batch.ids) if self.compiled else 0
        lengths = np.concatenate([batch.lengths, np.diff([*range(0, spare, FILLER_LENGTH), spare])]).astype(int)
        ids, types = np.pad(batch.ids, (0, spare)), np.pad(batch.types, (0, spare))
        places = np.arange(len(ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        index = batch.tensor(wanted)
        trimmed = self._trims and not self.compiled and len(wanted) > 0
        inputs = self._inputs(batch, ids[None], types[None], places[None])
        pack = packing.KERNELS[kernel](batch, lengths)
        masks = Masks(batch.tensor(np.pad(token_seeds(batch, "encoder"), (0, spare))[None])) if self.training else None
        with KeyedDropout(masks, functions=False):
            hidden = self.model(**inputs, pack=pack, wanted=index if trimmed else None)[0].squeeze(0)
        return hidden if trimmed else hidden.index_select(0, index)

    def pack(self, kernel: str = "grouped", compile_mode: str | None = None) -> None:
        """Run on packed tokens from now on, if a trial gives what padding gives. Otherwise say so, and run padded.

        Args:
            kernel: The attention kernel, a key of `packing.KERNELS`.
            compile_mode: A mode of `torch.compile` for the layers. Once they are compiled, further calls do nothing.
        """
        if self.compiled or (kernel, compile_mode) == (self.kernel, None):
            return
        if self.family not in packing.FAMILIES:
            log.info(f"This encoder ({self.family}) runs padded: packing is not available for its family.")
            return
        training = self.training
        self.kernel, self.model.config._attn_implementation = None, self._padded_attention
        self.eval()
        try:
            self._try_packing(kernel, packing.UNCOMPILED_ATTENTION if compile_mode else packing.ATTENTION)
        except (AssertionError, RuntimeError, TypeError) as error:
            self.model.config._attn_implementation = self._padded_attention
            reason = str(error).partition("\n")[0][:160]
            log.warning(f"Packed input failed its trial, so the encoder runs padded: {reason}")
        else:
            self.kernel, self.compiled = kernel, compile_mode is not None
        self.train(training)
        if self.compiled:
            torch._dynamo.config.recompile_limit = MAX_COMPILED_SHAPES
            for layer in self._layers() or [self.model.encoder]:
                layer.compile(mode=compile_mode, dynamic=False if compile_mode == "reduce-overhead" else None)

    def _trial_examples(self) -> list[Example]:
        """Three short examples of different lengths."""
        tokenizer = self.pretrained.tokenizer
        ids = [token % len(tokenizer.pretrained) for token in range(1005, 1013)]
        windows = [tokenizer.window(ids[:1]), tokenizer.window(ids[1:3], ids[3:5]), tokenizer.window(ids[5:])]
        return [replace(Example.of([window]), key=key) for key, window in enumerate(windows, 1)]

    @torch.no_grad()
    def _try_packing(self, kernel: str, attention: str) -> None:
        batch = Batch(self._trial_examples()).to(self.model.device)
        wanted, half = np.arange(1, len(batch.ids)), kernel == "flash"
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=half):
            padded = self._padded(batch, wanted)
            self.model.config._attn_implementation = attention
            packed = self._packed(batch, wanted, kernel)
        assert (packed - padded).norm() <= (HALF_ROUNDING if half else 1e-4) * padded.norm(), "the hidden states differ"

    def keyed_dropout_gap(self) -> str | None:
        """Why some dropout masks depend on the layout, or None if all are keyed by example. Call it after `pack`."""
        config = self.model.config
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

    def checkpoint_gradients(self) -> None:
        """Recompute each layer during the backward pass, to save memory."""
        if not self.model.supports_gradient_checkpointing:
            raise InputError(f"model.gradient_checkpointing: the {self.family} family does not have it.")
        self.model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": checkpoint_contexts})
        self.model.disable_input_require_grads()  # only reentrant checkpoints need that hook, and it cannot be pickled
