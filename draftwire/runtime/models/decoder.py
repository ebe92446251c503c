"""The native decoder, for the dense Llama family. The rows of a pass are packed side by side."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.runtime.backends.ops import Attention, Matrix, Ops, Stack
from draftwire.runtime.cache.paged import PAGE_TOKENS, KVCache, KVLayout
from draftwire.runtime.cache.state import CacheSource, Footprint
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Extension, Model
from draftwire.runtime.weights.formats import Stored
from draftwire.sources.config import DecoderConfig

Adapted = dict[LoraAdapter, Tensor]
"""The positions of a pass that run under each adapter."""


@dataclass(frozen=True, slots=True)
class Layer:
    index: int
    matrices: dict[str, Matrix]  # by the names in projections.py
    attention_norm: Tensor
    mlp_norm: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None


class Layers(CacheSource):
    """Decoder layers and their cache. A prediction head is one of them with other inputs."""

    def __init__(self, config: DecoderConfig, ops: Ops, layout: KVLayout, layers: list[Layer]) -> None:
        self.config, self.ops, self.layout, self.layers = config, ops, layout, layers
        self.max_context = config.max_context
        self.footprint = Footprint(layout.page_bytes // PAGE_TOKENS, 0, layout.dtype)

    def new_cache(self) -> KVCache:
        return KVCache(self.layout)

    def load_cache(self, tensors: Mapping[str, Tensor]) -> KVCache:
        self.ops.activate()
        return KVCache.from_tensors(self.layout, tensors["keys"], tensors["values"])

    def begin(self, rows: Sequence[Extension]) -> Attention:
        """Lengthens the caches by the rows' tokens. The attention that is returned fills the new slots."""
        spans = []
        positions: list[int] = []
        for cache, tokens, *_ in rows:
            assert isinstance(cache, KVCache)
            cache.make_room(len(tokens))
            spans.append((cache, len(tokens)))
            positions += range(cache.length, cache.length + len(tokens))
        attend = self.ops.attention(self.config, spans, torch.from_numpy(self.config.rotary(positions)))
        for cache, count in spans:
            cache.length += count
        return attend

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.norm(x, weight, self.config.norm_eps)

    def attend(self, layer: Layer, normed: Tensor, attend: Attention, adapted: Adapted) -> Tensor:
        return attend(layer.index, self._project(layer, "qkv", normed, adapted), layer.q_norm, layer.k_norm)

    def after_attention(self, layer: Layer, x: Tensor, mixed: Tensor, adapted: Adapted) -> Tensor:
        x = self._project(layer, "out", mixed, adapted, x)
        both = self._project(layer, "up", self.norm(x, layer.mlp_norm), adapted)
        return self._project(layer, "down", self.ops.gated_silu(both), adapted, x)

    def _project(self, layer: Layer, name: str, x: Tensor, adapted: Adapted, residual: Tensor | None = None) -> Tensor:
        y = self.ops.linear(x, layer.matrices[name], residual)
        for adapter, positions in adapted.items():
            adapter.apply(self.ops, layer.index, name, x, y, positions)
        return y


@dataclass(frozen=True)
class Tables:
    """The two ends of a model."""

    embeddings: Stored
    lm_head: Matrix

    def embed(self, ops: Ops, rows: Sequence[Extension]) -> Tensor:
        return ops.embed(self.embeddings, [token for row in rows for token in row.tokens])


class Decoder(Layers, Model):
    def __init__(self, body: Layers, tables: Tables, final_norm: Tensor) -> None:
        super().__init__(body.config, body.ops, body.layout, body.layers)
        self.tables, self.final_norm = tables, final_norm
        self.vocab_size, self.backend, self.exact = len(tables.embeddings), self.ops.name, self.ops.exact
        self.stored_as = str(self.layers[0].matrices["qkv"].data.dtype)
        self._replays: dict[tuple[int, ...], Stack] = {}

    def reserve(self, nbytes: int) -> None:
        self.layout.reserve(nbytes // self.layout.page_bytes)

    def extend(self, rows: Sequence[Extension]) -> Tensor:
        ops, last = self.ops, len(self.layers)
        ops.activate()
        taps = tuple(sorted({layer for row in rows for layer in row.cache.states.layers}))
        counts, wanted = [len(row.tokens) for row in rows], wanted_positions(rows)
        x, attend, adapted = self.tables.embed(ops, rows), self.begin(rows), self._adapted(rows, counts)
        stack = functools.partial(self._fill_caches, taps, adapted)
        if not adapted:
            stack = self._replays.get(taps) or self._replays.setdefault(taps, ops.replayable(stack))  # type: ignore[assignment]
        x, mixed, *tapped = stack(x, attend)
        if last not in taps and len(wanted) < len(x):
            x, mixed = ops.take(x, wanted), ops.take(mixed, wanted)
            adapted = self._adapted(rows, [row.logits for row in rows])
        x = self.norm(self.after_attention(self.layers[-1], x, mixed, adapted), self.final_norm)
        if taps:
            states = dict(zip(taps, [*tapped, x], strict=False))
            for index, row in enumerate(rows):
                own = slice(sum(counts[:index]), sum(counts[: index + 1]))
                if row.cache.states.layers:
                    row.cache.states.append(torch.stack([states[layer][own] for layer in row.cache.states.layers], 1))
        if not wanted:
            ops.wait()  # no readback will, and the pass is timed
        return ops.linear(ops.take(x, wanted) if len(wanted) < len(x) else x, self.tables.lm_head)

    def _fill_caches(self, taps: Sequence[int], adapted: Adapted, x: Tensor, attend: Attention) -> tuple[Tensor, ...]:
        """All up to the last layer's attention. What follows it matters only where logits are wanted."""
        tapped = []
        for layer in self.layers:
            if layer.index in taps:
                tapped.append(x)
            mixed = self.attend(layer, self.norm(x, layer.attention_norm), attend, adapted)
            if layer is not self.layers[-1]:
                x = self.after_attention(layer, x, mixed, adapted)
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
