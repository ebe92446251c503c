"""The native decoder: a loop over blocks. The rows of a pass are packed side by side."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwire.runtime.backends.mixers import AttentionBatch, DeltaNetBatch, MixerPass
from draftwire.runtime.backends.ops import LayerStack, Matrix, Ops
from draftwire.runtime.cache.native import NativeCache, PageGroup, StateLayout
from draftwire.runtime.cache.recurrent import RecurrentLayout
from draftwire.runtime.cache.state import CacheSource, pages_for
from draftwire.runtime.models.blocks import CacheSlot, DecoderBlock, LoraPositions
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Model, RowInput
from draftwire.runtime.weights.formats import StoredMatrix
from draftwire.sources.blocks import AttentionSpec, DeltaNetSpec, Scales
from draftwire.sources.config import DecoderConfig

_TYPICAL_ROW_TOKENS = 4096  # reserved memory is divided among the page groups as a row of this length divides it


class BlockStack(CacheSource):
    """A sequence of blocks and the layout of their cache. It is the body of a decoder or of a prediction head."""

    def __init__(self, config: DecoderConfig, ops: Ops, blocks: list[DecoderBlock], kv_dtype: torch.dtype) -> None:
        self.config = config
        self.ops = ops
        self.blocks = blocks
        self.max_context = config.max_context
        layers_of: dict[AttentionSpec | DeltaNetSpec, list[int]] = {}  # the layers that hold state, by their mixer
        for index, block in enumerate(config.blocks):
            if block.kv_source_layer is None:
                layers_of.setdefault(block.mixer, []).append(index)
        self.attention_specs = [spec for spec in layers_of if isinstance(spec, AttentionSpec)]
        self._deltanet = next((spec for spec in layers_of if isinstance(spec, DeltaNetSpec)), None)
        self._slots = [
            CacheSlot(
                self.attention_specs.index(block.mixer) if isinstance(block.mixer, AttentionSpec) else 0,
                layers_of[block.mixer].index(index if block.kv_source_layer is None else block.kv_source_layer),
            )
            for index, block in enumerate(config.blocks)
        ]
        groups, recurrent = [], None
        for spec in self.attention_specs:
            window = spec.window if spec.window < config.max_context else 0
            groups.append(PageGroup(ops.page_layout(spec, len(layers_of[spec]), kv_dtype), window, layers_of[spec]))
        if deltanet := self._deltanet:
            shape = len(layers_of[deltanet]), deltanet.value_heads, deltanet.key_dim, deltanet.value_dim
            recurrent = RecurrentLayout(shape, deltanet.kernel - 1, deltanet.width, ops.device)
        self.layout = StateLayout(groups, recurrent)
        self.footprint = self.layout.footprint

    def new_cache(self) -> NativeCache:
        return NativeCache(self.layout)

    def load_cache(self, tensors: Mapping[str, Tensor]) -> NativeCache:
        self.ops.activate()
        return NativeCache.load(self.layout, tensors)

    def reserve(self, nbytes: int) -> None:
        self.ops.activate()
        tokens = min(_TYPICAL_ROW_TOKENS, self.max_context)
        for layout, window, _ in self.layout.groups:
            layout.reserve(nbytes * pages_for(min(tokens, 2 * window or tokens)) // self.footprint.nbytes(tokens))

    def begin(self, rows: Sequence[RowInput]) -> MixerPass:
        """Lengthen the rows' caches by their tokens, and return the mixers that will fill the new positions."""
        slices = []
        positions: list[int] = []
        for row in rows:
            cache, count = row.cache, len(row.tokens)
            assert isinstance(cache, NativeCache) and cache.layout is self.layout
            positions += range(cache.length, cache.length + count)
            slices.append(cache.extend(count, row.num_logits, row.min_rollback_length))
        by_group: list[Any] = list(zip(*slices, strict=True))
        groups = zip(self.attention_specs, self.layout.groups, by_group, strict=False)
        paged = [AttentionBatch(spec, group.layout, own, _rotary(spec, positions)) for spec, group, own in groups]
        return self.ops.begin(paged, DeltaNetBatch(self._deltanet, by_group[-1]) if self._deltanet else None)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.norm(x, weight, self.config.norm_eps)

    def scale_input(self, x: Tensor) -> Tensor:
        """Divide a hidden state by the residual multiplier r, as the blocks take it.

        x + r * f(norm(x)) is r * (x/r + f(norm(x/r))) if the norm's eps is divided by r squared. So blocks that work on
        x/r need no multiplication of their own.
        """
        return _scaled(x, 1 / self.config.scales.residual)

    def scale_output(self, x: Tensor) -> Tensor:
        """Undo `scale_input`."""
        return _scaled(x, self.config.scales.residual)

    def run_single_block(self, rows: Sequence[RowInput], x: Tensor, mixer_input: Tensor | None = None) -> Tensor:
        """Run a stack of one block, and return its output at the positions that want logits."""
        (block,) = self.blocks
        x = self.scale_input(x)
        normed = block.norm("mixer", x) if mixer_input is None else mixer_input
        mixed = block.mix(normed, self.begin(rows), self._slots[0], {})
        if not (wanted := logit_positions(rows)):
            return x[:0]
        return self.scale_output(block.finish(self.ops.select_rows(x, wanted), self.ops.select_rows(mixed, wanted), {}))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _rotary(spec: AttentionSpec, positions: list[int]) -> Tensor:
    """Return the cosines and sines for these positions. The angles are rounded to fp32, as in training."""
    angles = (np.array(positions, np.float32)[:, None] * np.array(spec.frequencies, np.float32)).astype(np.float64)
    table = np.stack([np.cos(angles), np.sin(angles)], axis=1) * spec.amplitude
    if spec.query_growth:
        factors = 1 + spec.query_growth * np.log1p(np.array(positions) // spec.query_growth_period)
        table = np.concatenate([table, table * factors[:, None, None]], axis=1)
    return torch.from_numpy(table.astype(np.float32))


@dataclass(frozen=True)
class EmbeddingTables:
    """A model's token embeddings and its LM head."""

    embeddings: StoredMatrix | Matrix
    lm_head: Matrix
    scales: Scales

    def embed(self, ops: Ops, tokens: Sequence[int]) -> Tensor:
        return _scaled(ops.embed(self.embeddings, tokens), self.scales.embedding)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        logits = ops.linear(_scaled(x, 1 / self.scales.logit_divisor), self.lm_head)
        return ops.soft_cap(logits, self.scales.logit_cap) if self.scales.logit_cap else logits


@dataclass(frozen=True)
class PerLayerInputs:
    """Computes each block's extra input: a second token embedding plus a projection of the first."""

    table: StoredMatrix | Matrix
    projection: Matrix
    norm: Tensor

    def __call__(self, body: BlockStack, tokens: Sequence[int], x: Tensor) -> Sequence[Tensor]:
        ops, width = body.ops, len(self.norm)
        embedded = ops.embed(self.table, tokens) * width**0.5
        projected = ops.linear(x, self.projection) * x.shape[1] ** -0.5
        summed = ops.norm(projected, self.norm, body.config.norm_eps, embedded, 0.5**0.5)
        return summed.view(len(x), -1, width).transpose(0, 1).contiguous().unbind()


class Decoder(BlockStack, Model):
    def __init__(
        self,
        body: BlockStack,
        tables: EmbeddingTables,
        final_norm: Tensor,
        vocab_size: int,
        per_layer_inputs: PerLayerInputs | None = None,
    ) -> None:
        super().__init__(body.config, body.ops, body.blocks, body.footprint.dtype)
        self.tables = tables
        self.final_norm = final_norm
        self.vocab_size = vocab_size
        self.backend = self.ops.name
        self.exact = self.ops.exact
        self.keeps_tokens_on_device = self.ops.keeps_tokens_on_device
        self._per_layer_inputs = per_layer_inputs
        self._replays: dict[tuple[int, ...], LayerStack] = {}  # by the tapped layers

    def extend(self, rows: Sequence[RowInput]) -> Tensor:
        ops = self.ops
        ops.activate()
        taps = tuple(sorted({layer for row in rows for layer in row.cache.states.layers}))
        tokens = [token for row in rows for token in row.tokens]
        wanted = logit_positions(rows)
        lora = self._lora_positions(rows, [len(row.tokens) for row in rows])
        x = self.tables.embed(ops, tokens)
        inputs = self._per_layer_inputs(self, tokens, x) if self._per_layer_inputs else ()
        stack: LayerStack = functools.partial(self._fill_caches, taps, lora)
        if not lora:
            stack = self._replays.get(taps) or self._replays.setdefault(taps, ops.replayable(stack))
        x, mixed, *tapped = stack(self.scale_input(x), self.begin(rows), *inputs[:-1])
        inputs = inputs[-1:]
        if len(self.blocks) not in taps and len(wanted) < len(x):
            x, mixed, *inputs = (ops.select_rows(each, wanted) for each in (x, mixed, *inputs))
            lora = self._lora_positions(rows, [row.num_logits for row in rows])
        if len(x):
            x = self.norm(self.scale_output(self.blocks[-1].finish(x, mixed, lora, *inputs)), self.final_norm)
        if taps:
            _record_hidden_states(rows, dict(zip(taps, [*map(self.scale_output, tapped), x], strict=False)))
        if not wanted:
            ops.wait()  # the pass is timed, and there is no readback that would wait for it
            return x.new_empty(0, self.tables.lm_head.outputs)
        return self.tables.logits(ops, ops.select_rows(x, wanted) if len(wanted) < len(x) else x)

    def _fill_caches(
        self, taps: Sequence[int], lora: LoraPositions, x: Tensor, mixers: MixerPass, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Run all blocks up to the last one's mixer. The rest of the model is needed only where logits are wanted."""
        tapped = []
        for block, slot in zip(self.blocks, self._slots, strict=True):
            if block.index in taps:
                tapped.append(x)
            mixed = block.mix(block.norm("mixer", x), mixers, slot, lora)
            if block is not self.blocks[-1]:
                x = block.finish(x, mixed, lora, inputs[block.index] if inputs else None)
        return x, mixed, *tapped

    def _lora_positions(self, rows: Sequence[RowInput], counts: Sequence[int]) -> LoraPositions:
        indices: dict[LoraAdapter, list[int]] = {}
        first = 0
        for row, count in zip(rows, counts, strict=True):
            if row.adapter and count:
                indices.setdefault(row.adapter, []).extend(range(first, first + count))
            first += count
        return {adapter: self.ops.upload(torch.tensor(each)) for adapter, each in indices.items()}


def _record_hidden_states(rows: Sequence[RowInput], by_layer: Mapping[int, Tensor]) -> None:
    """Give each row its positions of the layers that it taps."""
    start = 0
    for row in rows:
        end = start + len(row.tokens)
        if layers := row.cache.states.layers:
            row.cache.states.append(torch.stack([by_layer[layer][start:end] for layer in layers], 1))
        start = end


def logit_positions(rows: Sequence[RowInput]) -> list[int]:
    """Return the positions of a packed pass whose logits are wanted."""
    wanted: list[int] = []
    end = 0
    for row in rows:
        end += len(row.tokens)
        wanted += range(end - row.num_logits, end)
    return wanted
