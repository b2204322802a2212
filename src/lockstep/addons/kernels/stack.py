"""An encoder's forward and backward passes over a pack, without autograd.

The matrix products are cuBLAS's. They read a copy of the weights in their own type, and add their gradients to the
flat buffer in float32. Nothing here waits for the device or depends on a tensor's values, so all can be captured.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from lockstep import internals
from lockstep.addons.kernels import families
from lockstep.addons.kernels.attention import Attention
from lockstep.addons.kernels.flat import Flat
from lockstep.addons.kernels.launching import TOKEN_MULTIPLE, Drop, Tiles, tiles_for
from lockstep.addons.kernels.norms import Normed, States, add_and_norm, add_and_norm_backward, bias_backward
from lockstep.model.dropout import MULTIPLIER, boost, drop_rows, long_mask, offsets_of, token_seeds
from lockstep.model.encoder import LAYERS_PER_STAGE, Encoder
from lockstep.model.pretrained import Pretrained
from lockstep.tasks.batch import Batch

INPUT_ROWS = 6
MAX_PARTS = 512  # of a sum over tokens


def pack_size(tokens: int) -> int:
    """Round up to one of eight sizes per doubling, so that a run needs few graphs."""
    step = max(TOKEN_MULTIPLE, 2 ** (tokens.bit_length() - 1) // 8)
    return -(-tokens // step) * step


def fillers(size: int) -> np.ndarray:
    """A pack with no real token. Its rows are ids, types, positions, dropout seeds, and the range that each sees."""
    inputs = np.zeros((INPUT_ROWS, size), np.int64)
    inputs[4] = np.arange(size)  # a filler sees only itself
    inputs[5] = inputs[4] + 1
    return inputs


def pack(pretrained: Pretrained, uses_types: bool, dropout: bool, batch: Batch) -> np.ndarray:
    """A stack's input: the batch's tokens, and then fillers."""
    if (prepared := batch.prepared.get(_pack_key(pretrained, uses_types))) is not None:
        return prepared
    tokens, starts = len(batch.ids), np.repeat(batch.starts, batch.lengths)
    inputs = fillers(pack_size(tokens))
    inputs[0, :tokens] = batch.ids
    if uses_types:
        inputs[1, :tokens] = batch.types
    inputs[2, :tokens] = pretrained.position_ids(batch.ids, np.arange(tokens) - starts)
    if dropout:
        inputs[3, :tokens] = token_seeds(batch, "encoder")
    inputs[4, :tokens] = starts
    inputs[5, :tokens] = starts + np.repeat(batch.lengths, batch.lengths)
    return inputs


def pack_ahead(pretrained: Pretrained, uses_types: bool, batch: Batch) -> None:
    """For a loader's worker. A pass without dropout can use this pack too, as it does not read the seeds."""
    batch.prepared[_pack_key(pretrained, uses_types)] = pack(pretrained, uses_types, True, batch)


def _pack_key(pretrained: Pretrained, uses_types: bool) -> tuple[Any, ...]:
    """Another encoder may run on the same batch."""
    return "pack", uses_types, pretrained.first_position, pretrained.config.pad_token_id


class Mode(NamedTuple):
    dropout: bool
    backward: bool  # whether a backward pass may follow


class Dropouts:
    """An encoder's dropouts, given as their rates in the order of the forward pass."""

    def __init__(self, rates: Sequence[float], device: torch.device) -> None:
        self.rates = rates
        self.masks = {rate: long_mask(rate, device) for rate in rates if rate}
        # Each dropout that is on advances the tokens' generators, which multiplies their seeds once more.
        advances = np.cumsum([rate > 0 for rate in rates]).tolist()
        factors = np.array([pow(MULTIPLIER, count, 2**64) for count in advances], np.uint64)
        self.factors = torch.from_numpy(factors.view(np.int64)).to(device, non_blocking=True)

    def draw(self, seeds: Tensor) -> list[Drop]:
        offsets = offsets_of(self.factors[:, None] * seeds).int()
        return [
            Drop(self.masks[rate], own, boost(rate)) if rate else Drop()
            for rate, own in zip(self.rates, offsets, strict=True)
        ]


class Linear:
    """One or more `nn.Linear` with the same input, as one product."""

    weight: Tensor  # `Copies` gives it these two
    bias: Tensor

    def __init__(self, modules: Sequence[nn.Linear]) -> None:
        self.weights, self.biases = [each.weight for each in modules], [each.bias for each in modules]

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight.T)

    def backward(self, d_out: Tensor, x: Tensor, flat: Flat) -> Tensor:
        """Add to the weight's gradient, and return that of `x`. The bias is left to the caller."""
        d_weight = flat.view(flat.gradients, *self.weights)
        if x.dtype == d_weight.dtype:
            d_weight.addmm_(d_out.T, x)
        else:
            torch.addmm(d_weight, d_out.T, x, out_dtype=d_weight.dtype, out=d_weight)
        return d_out @ self.weight


class Copies:
    """Gives each of `linears` its weights in `dtype`. Those that lie in `flat` are copied as one long tensor."""

    def __init__(self, linears: Sequence[Linear], dtype: torch.dtype, flat: Flat | None) -> None:
        groups = [group for linear in linears for group in (linear.weights, linear.biases)]
        places = [flat.place(group) if flat else None for group in groups]
        start = min((place.start for place in places if place), default=0)
        stop = max((place.stop for place in places if place), default=0)
        self._source = flat.weights[start:stop] if flat else groups[0][0].new_empty(0)
        self._long = torch.empty_like(self._source, dtype=dtype)
        self._other_sources: list[Tensor] = []
        self._others: list[Tensor] = []
        copies = []
        for group, place in zip(groups, places, strict=True):
            shape = (sum(map(len, group)), *group[0].shape[1:])
            if place:
                copies.append(self._long[place.start - start : place.stop - start].view(shape))
            else:
                copies.append(self._long.new_empty(shape))
                self._other_sources += group
                self._others += copies[-1].chunk(len(group))
        for linear, weight, bias in zip(linears, copies[::2], copies[1::2], strict=True):
            linear.weight, linear.bias = weight, bias

    def refresh(self) -> None:
        self._long.copy_(self._source)
        if self._others:
            internals.copy_each(self._others, self._other_sources)


class Pass(NamedTuple):
    """What all layers of one pass share."""

    inputs: Tensor
    attention: Attention
    drops: list[Drop]  # the embeddings' one, and then three for each layer
    tiles: Tiles


class Embeddings:
    """They are little work, so torch's own operators do it."""

    def __init__(self, modules: families.EmbeddingModules, dtype: torch.dtype) -> None:
        self.modules, self.dtype = modules, dtype
        self.learns = modules.words.weight.requires_grad
        self.linears = [Linear([modules.projection])] if modules.projection else []

    def _tables(self, inputs: Tensor) -> list[tuple[nn.Embedding, Tensor]]:
        tables = (self.modules.words, self.modules.types, self.modules.positions)
        return [(table, rows) for table, rows in zip(tables, inputs, strict=False) if table is not None]

    def _dropout(self, values: Tensor, drop: Drop) -> Tensor:
        """It is its own gradient."""
        return values if drop.offsets is None else drop_rows(values, drop.offsets, self.modules.dropout)

    def forward(self, this: Pass) -> tuple[States, tuple[Tensor, ...]]:
        norm = self.modules.norm
        summed, *others = (table.weight.index_select(0, rows) for table, rows in self._tables(this.inputs))
        for other in others:
            summed += other
        x, mean, inverse_std = torch.native_layer_norm(summed, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
        x = self._dropout(x, this.drops[0])
        rounded = x.to(self.dtype)
        saved = (summed, mean, inverse_std, rounded)
        for projection in self.linears:
            rounded = projection.forward(rounded)
            x = rounded.float()
        return States(x, rounded), saved

    def backward(self, d_out: States, saved: tuple[Tensor, ...], this: Pass, flat: Flat) -> None:
        summed, mean, inverse_std, rounded = saved
        norm, d_x = self.modules.norm, d_out.full + d_out.rounded
        for projection in self.linears:
            flat.view(flat.gradients, *projection.biases).add_(d_x.sum(0))
            d_x = projection.backward(d_x.to(self.dtype), rounded, flat).float()
        d_x = self._dropout(d_x, this.drops[0])
        d_summed, d_gain, d_bias = torch.ops.aten.native_layer_norm_backward(
            d_x, summed, norm.normalized_shape, mean, inverse_std, norm.weight, norm.bias, [True, True, True]
        )
        flat.view(flat.gradients, norm.weight).add_(d_gain)
        flat.view(flat.gradients, norm.bias).add_(d_bias)
        for table, rows in self._tables(this.inputs):
            padding = -1 if table.padding_idx is None else table.padding_idx
            size = internals.rows_at_once(rows)
            for d_part, part in zip(d_summed.split(size), rows.split(size), strict=True):
                d_table = torch.ops.aten.embedding_dense_backward(d_part, part, table.num_embeddings, padding, False)
                flat.view(flat.gradients, table.weight).add_(d_table)


class Activations(NamedTuple):
    """What a layer's backward pass needs."""

    given: Tensor
    qkv: Tensor
    attended: Tensor
    log_sums: Tensor
    mix_normed: Normed
    middle: Tensor
    raised: Tensor
    active: Tensor
    down_normed: Normed


class Layer:
    """Attention and then a feed-forward block, each followed by dropout, the residual and LayerNorm."""

    def __init__(self, modules: families.LayerModules, index: int) -> None:
        self.modules, self.learns = modules, modules.query.weight.requires_grad
        self.drops = slice(1 + 3 * index, 4 + 3 * index)
        self.qkv = Linear([modules.query, modules.key, modules.value])
        self.mix, self.up, self.down = (Linear([each]) for each in (modules.mix, modules.up, modules.down))
        self.linears = [self.qkv, self.mix, self.up, self.down]
        # The parameters whose gradients are sums over tokens, by the kernel that writes them.
        self.summed = [
            [modules.down.bias, modules.down_norm.weight, modules.down_norm.bias],
            self.up.biases,
            [modules.mix.bias, modules.mix_norm.weight, modules.mix_norm.bias],
            self.qkv.biases,
        ]

    def forward(self, x: States, this: Pass) -> tuple[States, Activations]:
        attention_drop, mix_drop, down_drop = this.drops[self.drops]
        qkv = self.qkv.forward(x.rounded)
        attended, log_sums = this.attention.forward(qkv, attention_drop)
        mixed = self.mix.forward(attended)
        middle, mix_normed = add_and_norm(mixed, x.full, self.modules.mix_norm, mix_drop, this.tiles)
        raised = self.up.forward(middle.rounded)
        active = gelu(raised)
        lowered = self.down.forward(active)
        out, down_normed = add_and_norm(lowered, middle.full, self.modules.down_norm, down_drop, this.tiles)
        saved = Activations(x.rounded, qkv, attended, log_sums, mix_normed, middle.rounded, raised, active, down_normed)
        return out, saved

    def backward(self, d_out: States, saved: Activations, this: Pass, flat: Flat) -> States:
        """Add to the parameters' gradients, and return that of the layer's input."""
        attention_drop, mix_drop, down_drop = this.drops[self.drops]
        modules, tiles = self.modules, this.tiles
        widths = [sum(map(len, parameters)) for parameters in self.summed]
        parts = d_out.full.new_empty(min(len(d_out.full) // tiles.tokens_per_part, MAX_PARTS), sum(widths))
        down_parts, up_parts, mix_parts, qkv_parts = parts.split(widths, dim=1)

        d_full, d_lowered = add_and_norm_backward(
            d_out, saved.down_normed, modules.down_norm, down_drop, down_parts, tiles
        )
        d_raised = self.down.backward(d_lowered, saved.active, flat)
        bias_backward(d_raised, up_parts, tiles, before_gelu=saved.raised)
        d_middle = States(d_full, self.up.backward(d_raised, saved.middle, flat))

        d_full, d_mixed = add_and_norm_backward(
            d_middle, saved.mix_normed, modules.mix_norm, mix_drop, mix_parts, tiles
        )
        d_attended = self.mix.backward(d_mixed, saved.attended, flat)
        d_qkv = this.attention.backward(d_attended, saved.qkv, saved.attended, saved.log_sums, attention_drop)
        bias_backward(d_qkv, qkv_parts, tiles)

        gradients = [flat.view(flat.gradients, each) for parameters in self.summed for each in parameters]
        internals.add_each(gradients, parts.sum(0).split([len(each) for each in gradients]))
        return States(d_full, self.qkv.backward(d_qkv, saved.given, flat))


class Stack:
    """The embeddings and layers of `encoder`. It holds the activations of its latest forward pass.

    Call it with autograd and autocast off, and call `refresh` first whenever the weights may have changed.

    Args:
        encoder: One in which `families.uncovered` finds nothing.
        dtype: That of the matrix products. The residuals, the norms and the softmax are in float32.
        flat: Gets the gradients. Without it, there are only forward passes.

    Attributes:
        stages: The layers that learn, in the groups and the order in which `backward` finishes them.
    """

    def __init__(self, encoder: Encoder, dtype: torch.dtype, flat: Flat | None = None) -> None:
        model = encoder.model
        self.dtype, self.flat, self.device = dtype, flat, model.device
        self.hidden, self.heads = model.config.hidden_size, model.config.num_attention_heads
        self.tiles, self.recomputes = tiles_for(self.device, dtype), encoder.checkpointed
        self.embeddings = Embeddings(families.embedding_modules(model), dtype)
        self.layers = [Layer(modules, index) for index, modules in enumerate(families.layer_modules(model))]
        rates = [self.embeddings.modules.dropout]
        for layer in self.layers:
            rates += [layer.modules.attention_dropout, layer.modules.mix_dropout, layer.modules.down_dropout]
        self.dropouts = Dropouts(rates, self.device)
        learning = [layer for layer in reversed(self.layers) if layer.learns]
        self.stages = [learning[at : at + LAYERS_PER_STAGE] for at in range(0, len(learning), LAYERS_PER_STAGE)]
        linears = [*self.embeddings.linears, *(linear for layer in self.layers for linear in layer.linears)]
        self._copies = Copies(linears, dtype, flat)
        self.max_tokens = 2**31 // max(len(linear.bias) for linear in linears)  # the kernels' addresses have 32 bits
        self._saved: list[Any] = []

    def refresh(self) -> None:
        """Copy the weights into the type of the products."""
        self._copies.refresh()

    def forward(self, inputs: Tensor, mode: Mode) -> Tensor:
        """The hidden states of a `pack`, [tokens, hidden] in float32."""
        self._saved = []
        starts, ends = inputs[4:].int()
        drops = self.dropouts.draw(inputs[3]) if mode.dropout else [Drop()] * len(self.dropouts.rates)
        this = Pass(inputs, Attention(starts, ends, self.heads, self.tiles), drops, self.tiles)
        x, embedded = self.embeddings.forward(this)
        by_layer: list[States | Activations] = []
        for layer in self.layers:
            given = x
            x, activations = layer.forward(given, this)
            if mode.backward and layer.learns:
                by_layer.append(given if self.recomputes else activations)
        if mode.backward:
            self._saved = [this, embedded, by_layer]
        return x.full

    def backward(self, gradient: Tensor) -> Iterator[None]:
        """Run the latest forward pass backwards, and add to the flat gradients.

        It is a generator. It pauses after each of `stages`, and once more after the embeddings if they learn.
        """
        assert self.flat is not None
        (this, embedded, by_layer), self._saved = self._saved, []
        d_x = States(gradient, torch.zeros_like(gradient, dtype=self.dtype))
        for stage in self.stages:
            for layer in stage:
                saved = by_layer.pop()
                if self.recomputes:
                    saved = layer.forward(saved, this)[1]
                d_x = layer.backward(d_x, saved, this, self.flat)
            yield
        if self.embeddings.learns:
            self.embeddings.backward(d_x, embedded, this, self.flat)
            yield
