"""The decoder of the dense Llama family, with its one operation: extend rows by some tokens each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from draftwire.runtime.config import DecoderConfig
from draftwire.runtime.kv_cache import KVCache, KVLayout
from draftwire.runtime.ops import Matrix, Ops

if TYPE_CHECKING:
    from draftwire.runtime.lora import Adapter


class Extension(NamedTuple):
    """One row's share of a pass. Prefill, decode and verify differ only in these numbers."""

    cache: KVCache
    tokens: Sequence[int]
    logits: int  # for how many of the last tokens
    adapter: "Adapter | None" = None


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
    embeddings: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix

    @property
    def vocab_size(self) -> int:
        return self.embeddings.outputs

    def new_cache(self) -> KVCache:
        return KVCache(self.layout)

    def extend(self, rows: Sequence[Extension]) -> Tensor:
        """Appends the tokens to their caches and returns the wanted logits, row after row: [positions, vocabulary]."""
        ops, eps = self.ops, self.config.norm_eps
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
        adapted = _adapted(rows, [len(row.tokens) for row in rows])

        def project(layer: Layer, name: str, x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = ops.linear(x, layer.matrices[name], residual)
            for adapter, indices in adapted.items():
                adapter.apply(ops, layer.index, name, x, y, indices)
            return y

        x = ops.lookup(self.embeddings, tokens)  # [tokens, hidden]
        for layer in self.layers:
            qkv = project(layer, "qkv", ops.norm(x, layer.attention_norm, eps))
            mixed = attend(layer.index, qkv, layer.q_norm, layer.k_norm)
            if layer is self.layers[-1] and len(wanted) < len(tokens):
                # The caches are complete, so from here on only the wanted positions matter.
                x, mixed, adapted = x[wanted], mixed[wanted], _adapted(rows, [row.logits for row in rows])
            x = project(layer, "out", mixed, x)
            x = project(layer, "down", ops.gated_silu(project(layer, "up", ops.norm(x, layer.mlp_norm, eps))), x)
        logits = ops.linear(ops.norm(x, self.final_norm, eps), self.head)
        for row in rows:
            row.cache.length += len(row.tokens)
        return logits


def _adapted(rows: Sequence[Extension], counts: Sequence[int]) -> "dict[Adapter, list[int]]":
    """The positions of the pass that run under each adapter."""
    indices: dict[Adapter, list[int]] = {}
    first = 0
    for row, count in zip(rows, counts, strict=True):
        if row.adapter and count:
            indices.setdefault(row.adapter, []).extend(range(first, first + count))
        first += count
    return indices
