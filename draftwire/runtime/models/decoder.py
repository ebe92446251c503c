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
from draftwire.runtime.models.blocks import Adapted, Block, Slot
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Extension, Model
from draftwire.runtime.weights.formats import Stored
from draftwire.sources.blocks import AttentionSpec, DeltaNetSpec
from draftwire.sources.config import DecoderConfig

_USUAL_ROW = 4096  # tokens; memory that is set aside is divided among the kinds of state as such a row divides it


class Layers(CacheSource):
    """Blocks and their cache. A prediction head is one of them with other inputs."""

    def __init__(self, config: DecoderConfig, ops: Ops, blocks: list[Block], kv_dtype: torch.dtype) -> None:
        self.config, self.ops, self.blocks, self.max_context = config, ops, blocks, config.max_context
        holders: dict[AttentionSpec | DeltaNetSpec, list[int]] = {}
        for index, block in enumerate(config.blocks):
            if block.keys_from is None:
                holders.setdefault(block.mixer, []).append(index)
        self._attentions = [spec for spec in holders if isinstance(spec, AttentionSpec)]
        self._deltanet = next((spec for spec in holders if isinstance(spec, DeltaNetSpec)), None)
        self._slots = [
            Slot(
                self._attentions.index(block.mixer) if isinstance(block.mixer, AttentionSpec) else 0,
                holders[block.mixer].index(index if block.keys_from is None else block.keys_from),
            )
            for index, block in enumerate(config.blocks)
        ]
        groups, recurrent = [], None
        for spec in self._attentions:
            window = spec.window if spec.window < config.max_context else 0
            groups.append(PageGroup(ops.page_layout(spec, len(holders[spec]), kv_dtype), window, holders[spec]))
        if net := self._deltanet:
            shape = len(holders[net]), net.value_heads, net.key_dim, net.value_dim
            recurrent = RecurrentLayout(shape, net.kernel - 1, net.width, ops.device)
        self.layout = StateLayout(groups, recurrent)
        self.footprint = self.layout.footprint

    def new_cache(self) -> NativeCache:
        return NativeCache(self.layout)

    def load_cache(self, tensors: Mapping[str, Tensor]) -> NativeCache:
        self.ops.activate()
        return NativeCache.load(self.layout, tensors)

    def reserve(self, nbytes: int) -> None:
        self.ops.activate()
        tokens = min(_USUAL_ROW, self.max_context)
        for layout, window, _ in self.layout.groups:
            layout.reserve(nbytes * pages_for(min(tokens, 2 * window or tokens)) // self.footprint.nbytes(tokens))

    def begin(self, rows: Sequence[Extension]) -> MixerPass:
        """Lengthens the caches by the rows' tokens. The mixers that are returned fill the new positions."""
        shares = []
        positions: list[int] = []
        for row in rows:
            cache, count = row.cache, len(row.tokens)
            assert isinstance(cache, NativeCache) and cache.layout is self.layout
            positions += range(cache.length, cache.length + count)
            shares.append(cache.extend(count, row.logits, row.settled))
        parts: list[Any] = list(zip(*shares, strict=True))
        groups = zip(self._attentions, self.layout.groups, parts, strict=False)
        paged = [AttentionBatch(spec, group.layout, own, _rotary(spec, positions)) for spec, group, own in groups]
        return self.ops.begin(paged, DeltaNetBatch(self._deltanet, parts[-1]) if self._deltanet else None)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.norm(x, weight, self.config.norm_eps)

    def run(self, rows: Sequence[Extension], x: Tensor, normed: Tensor | None = None) -> Tensor:
        """The output of a lone block at the wanted positions. `normed` replaces its mixer's usual input."""
        (block,), wanted = self.blocks, wanted_positions(rows)
        mixed = block.mix(block.norm("mixer", x) if normed is None else normed, self.begin(rows), self._slots[0], {})
        return (
            block.finish(self.ops.select_rows(x, wanted), self.ops.select_rows(mixed, wanted), {}) if wanted else x[:0]
        )


def _rotary(spec: AttentionSpec, positions: list[int]) -> Tensor:
    """Cosines and sines of angles that are rounded to fp32, as in training."""
    angles = (np.array(positions, np.float32)[:, None] * np.array(spec.frequencies, np.float32)).astype(np.float64)
    return torch.from_numpy((np.stack([np.cos(angles), np.sin(angles)], axis=1) * spec.amplitude).astype(np.float32))


@dataclass(frozen=True)
class Tables:
    """The two ends of a model."""

    embeddings: Stored | Matrix
    lm_head: Matrix
    scale: float = 1.0  # of the embeddings
    cap: float = 0.0  # of the logits

    def embed(self, ops: Ops, rows: Sequence[Extension]) -> Tensor:
        x = ops.embed(self.embeddings, [token for row in rows for token in row.tokens])
        return x if self.scale == 1 else x * self.scale

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        logits = ops.linear(x, self.lm_head)
        return ops.soft_cap(logits, self.cap) if self.cap else logits


@dataclass(frozen=True)
class LayerInputs:
    """A second embedding for each block, mixed with a projection of the first."""

    table: Stored | Matrix
    projection: Matrix
    norm: Tensor

    def __call__(self, body: Layers, rows: Sequence[Extension], x: Tensor) -> Sequence[Tensor]:
        ops, width = body.ops, len(self.norm)
        own = ops.embed(self.table, [token for row in rows for token in row.tokens]) * width**0.5
        projected = ops.linear(x, self.projection) * x.shape[1] ** -0.5
        both = ops.norm(projected, self.norm, body.config.norm_eps, own, 0.5**0.5)
        return both.view(len(x), -1, width).transpose(0, 1).contiguous().unbind()


class Decoder(Layers, Model):
    def __init__(
        self, body: Layers, tables: Tables, final_norm: Tensor, vocab_size: int, layer_inputs: LayerInputs | None = None
    ) -> None:
        super().__init__(body.config, body.ops, body.blocks, body.footprint.dtype)
        self.tables, self.final_norm, self._layer_inputs = tables, final_norm, layer_inputs
        self.vocab_size, self.backend, self.exact = vocab_size, self.ops.name, self.ops.exact
        self.keeps_tokens_on_device = self.ops.keeps_tokens_on_device
        self._replays: dict[tuple[int, ...], LayerStack] = {}

    def extend(self, rows: Sequence[Extension]) -> Tensor:
        ops, last = self.ops, len(self.blocks)
        ops.activate()
        taps = tuple(sorted({layer for row in rows for layer in row.cache.states.layers}))
        counts, wanted = [len(row.tokens) for row in rows], wanted_positions(rows)
        x, adapted = self.tables.embed(ops, rows), self._adapted(rows, counts)
        inputs = self._layer_inputs(self, rows, x) if self._layer_inputs else ()
        stack: LayerStack = functools.partial(self._fill_caches, taps, adapted)
        if not adapted:
            stack = self._replays.get(taps) or self._replays.setdefault(taps, ops.replayable(stack))
        x, mixed, *tapped = stack(x, self.begin(rows), *inputs[:-1])
        inputs = inputs[-1:]
        if last not in taps and len(wanted) < len(x):
            x, mixed, *inputs = (ops.select_rows(each, wanted) for each in (x, mixed, *inputs))
            adapted = self._adapted(rows, [row.logits for row in rows])
        if len(x):
            x = self.norm(self.blocks[-1].finish(x, mixed, adapted, *inputs), self.final_norm)
        if taps:
            states = dict(zip(taps, [*tapped, x], strict=False))
            for index, row in enumerate(rows):
                own = slice(sum(counts[:index]), sum(counts[: index + 1]))
                if row.cache.states.layers:
                    row.cache.states.append(torch.stack([states[layer][own] for layer in row.cache.states.layers], 1))
        if not wanted:
            ops.wait()  # no readback will, and the pass is timed
            return x.new_empty(0, self.tables.lm_head.outputs)
        return self.tables.logits(ops, ops.select_rows(x, wanted) if len(wanted) < len(x) else x)

    def _fill_caches(
        self, taps: Sequence[int], adapted: Adapted, x: Tensor, mixers: MixerPass, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """All up to the last block's mixer. What follows it matters only where logits are wanted."""
        tapped = []
        for block, slot in zip(self.blocks, self._slots, strict=True):
            if block.index in taps:
                tapped.append(x)
            mixed = block.mix(block.norm("mixer", x), mixers, slot, adapted)
            if block is not self.blocks[-1]:
                x = block.finish(x, mixed, adapted, inputs[block.index] if inputs else None)
        return x, mixed, *tapped

    def _adapted(self, rows: Sequence[Extension], counts: Sequence[int]) -> Adapted:
        indices: dict[LoraAdapter, list[int]] = {}
        first = 0
        for row, count in zip(rows, counts, strict=True):
            if row.adapter and count:
                indices.setdefault(row.adapter, []).extend(range(first, first + count))
            first += count
        return {adapter: self.ops.upload(torch.tensor(each)) for adapter, each in indices.items()}


def wanted_positions(rows: Sequence[Extension]) -> list[int]:
    """The positions of a packed pass whose logits are wanted."""
    wanted: list[int] = []
    end = 0
    for row in rows:
        end += len(row.tokens)
        wanted += range(end - row.logits, end)
    return wanted
