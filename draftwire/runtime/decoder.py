"""The decoder of the dense Llama family, with its one operation: extend rows by some tokens each."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.runtime.config import DecoderConfig
from draftwire.runtime.kv_cache import KVCache, KVLayout
from draftwire.runtime.lora import Adapter
from draftwire.runtime.ops import Attention, Matrix, Ops, Stack

Adapted = dict[Adapter, list[int]]
"""The positions of a pass that run under each adapter."""


class Extension(NamedTuple):
    """One row's share of a pass. Prefill, decode and verify differ only in these numbers."""

    cache: KVCache
    tokens: Sequence[int]
    logits: int  # for how many of the last tokens
    adapter: Adapter | None = None


@dataclass(frozen=True, slots=True)
class Layer:
    index: int
    matrices: dict[str, Matrix]  # by the names in projections.py
    attention_norm: Tensor
    mlp_norm: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None


@dataclass(frozen=True)
class Decoder:
    config: DecoderConfig
    ops: Ops
    layout: KVLayout
    embeddings: Tensor  # as stored
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix

    @property
    def vocab_size(self) -> int:
        return len(self.embeddings)

    def new_cache(self) -> KVCache:
        return KVCache(self.layout)

    def extend(self, rows: Sequence[Extension]) -> Tensor:
        """Appends the tokens to their caches and returns the wanted logits, row after row: [positions, vocabulary]."""
        ops = self.ops
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for row in rows:
            row.cache.make_room(len(row.tokens))
            tokens += row.tokens
            positions += range(row.cache.length, row.cache.length + len(row.tokens))
            wanted += range(len(tokens) - row.logits, len(tokens))
        rotary = torch.from_numpy(self.config.rotary(positions))
        attend = ops.attention(self.config, [(row.cache, len(row.tokens)) for row in rows], rotary)
        x = self.embeddings[tokens].float()  # [tokens, hidden]
        adapted = _adapted(rows, [len(row.tokens) for row in rows])
        x, mixed = self._fill_caches(x, attend, adapted) if adapted else self._replay(x, attend)
        if len(wanted) < len(tokens):
            x, mixed, adapted = x[wanted], mixed[wanted], _adapted(rows, [row.logits for row in rows])
        x = self._after_attention(self.layers[-1], x, mixed, adapted)
        logits = ops.linear(ops.norm(x, self.final_norm, self.config.norm_eps), self.head)
        for row in rows:
            row.cache.length += len(row.tokens)
        return logits

    def _fill_caches(self, x: Tensor, attend: Attention, adapted: Adapted) -> tuple[Tensor, Tensor]:
        """All up to the last layer's attention. What follows it matters only where logits are wanted."""
        for layer in self.layers:
            qkv = self._project(layer, "qkv", self.ops.norm(x, layer.attention_norm, self.config.norm_eps), adapted)
            mixed = attend(layer.index, qkv, layer.q_norm, layer.k_norm)
            if layer is not self.layers[-1]:
                x = self._after_attention(layer, x, mixed, adapted)
        return x, mixed

    def _after_attention(self, layer: Layer, x: Tensor, mixed: Tensor, adapted: Adapted) -> Tensor:
        x = self._project(layer, "out", mixed, adapted, x)
        both = self._project(layer, "up", self.ops.norm(x, layer.mlp_norm, self.config.norm_eps), adapted)
        return self._project(layer, "down", self.ops.gated_silu(both), adapted, x)

    def _project(self, layer: Layer, name: str, x: Tensor, adapted: Adapted, residual: Tensor | None = None) -> Tensor:
        y = self.ops.linear(x, layer.matrices[name], residual)
        for adapter, positions in adapted.items():
            adapter.apply(self.ops, layer.index, name, x, y, positions)
        return y

    @functools.cached_property
    def _replay(self) -> Stack:
        return self.ops.replayable(lambda x, attend: self._fill_caches(x, attend, {}))


def _adapted(rows: Sequence[Extension], counts: Sequence[int]) -> Adapted:
    indices: Adapted = {}
    first = 0
    for row, count in zip(rows, counts, strict=True):
        if row.adapter and count:
            indices.setdefault(row.adapter, []).extend(range(first, first + count))
        first += count
    return indices
