"""Describes a pass's rows as tables of integers on the GPU, and launches the attention and DeltaNet kernels."""

import array
import copy
from collections.abc import Callable, Sequence
from typing import Self

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from draftwire.runtime.backends.cuda.kernels import UNFUSED, attention, deltanet
from draftwire.runtime.backends.mixers import (
    AttentionBatch,
    AttentionWeights,
    DeltaNetBatch,
    DeltaNetWeights,
    MixerPass,
)
from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.cache.state import PAGE_TOKENS

_ALIGNMENT, _LANES = attention.ALIGNMENT.value, attention.LANES.value
_TOKEN_WORDS, _TILE_WORDS = attention.TOKEN_WORDS.value, attention.TILE_WORDS.value
_ROW_WORDS = deltanet.ROW_WORDS.value
_MIN_TABLE_WORDS = 1 << 14  # so that rows can grow for long before a graph must be captured again


def padded(size: int) -> int:
    """Round a token count up to one of a few sizes, so that few graphs are needed."""
    return size if size <= 8 else size + -size % (8 if size <= 64 else 32)


def _computed_dtype(layout: KVLayout) -> torch.dtype:
    return torch.float16 if layout.has_scales else layout.dtype


def _tile_sizes(layout: KVLayout) -> tuple[int, int, int]:
    """Return a tile's queries, a split's keys and a head's columns. They depend on the model, never the batch."""
    columns = next_power_of_2(layout.width)
    fitting = (1 << 14) // (columns * _computed_dtype(layout).itemsize)
    return min(64, max(16, fitting)), min(64, max(PAGE_TOKENS, fitting)), columns


def _paged_words(group: AttentionBatch, tokens: int) -> tuple[list[int], int]:
    """Return the token, tile and block tables as the kernels define them, and the number of tiles."""
    group_size, queries = group.spec.heads // group.spec.kv_heads, _tile_sizes(group.layout)[0]
    places: list[int] = []
    tiles: list[int] = []
    tables: list[int] = []
    for pages, start, length, count in group.rows:
        origin, token = len(tables) - start // PAGE_TOKENS, len(places) // _TOKEN_WORDS
        tables += [page.data_ptr() // _ALIGNMENT for page in pages]
        for first in range(0, count * group_size, queries):
            tiles += first, token, count, length, start, origin
        for position in range(length, length + count):
            places += position, tables[origin + position // PAGE_TOKENS]
    count = next_power_of_2(len(tiles) // _TILE_WORDS)
    places += [-1] * (tokens * _TOKEN_WORDS - len(places))
    return places + tiles + [0] * (count * _TILE_WORDS - len(tiles)) + tables, count


def _recurrent_words(recurrent: DeltaNetBatch) -> list[int]:
    words: list[int] = []
    token = 0
    for row in recurrent.rows:
        words += [each.data_ptr() for each in (row.state, row.past, row.settled, row.kept)]
        words += len(row.past), row.count, row.settle, token
        token += row.count
    return words + [0] * (next_power_of_2(len(recurrent.rows)) * _ROW_WORDS - len(words))


def integers(words: Sequence[int]) -> Tensor:
    return torch.frombuffer(array.array("q", words), dtype=torch.int64)


class TritonPass(MixerPass):
    """The mixers of one pass. Launches depend only on `shape`, and all else is in `tables`, so graphs can replay."""

    def __init__(
        self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None, upload: Callable[[Tensor], Tensor]
    ) -> None:
        self._held: object = paged, recurrent  # the tables hold only their addresses
        self._groups = [(group.spec, group.layout) for group in paged]
        self._deltanet = recurrent and (recurrent.spec, len(recurrent.rows[0].state))
        rows = recurrent.rows if recurrent else paged[0].rows
        self.tokens = padded(sum(row.count for row in rows))
        self.tables: list[Tensor] = []  # each group's words and rotary, and then the recurrent rows
        self._tiles: list[int] = []
        self._capacities: list[int] = []
        for group in paged:
            words, tiles = _paged_words(group, self.tokens)
            self.tables += upload(integers(words)), upload(group.rotary)
            self._tiles.append(tiles)
            self._capacities += max(_MIN_TABLE_WORDS, next_power_of_2(len(words))), self.tokens
        if recurrent:
            self.tables.append(upload(integers(_recurrent_words(recurrent))))
            self._capacities.append(len(self.tables[-1]))
        self.shape = (self.tokens, *self._tiles, *self._capacities)

    def empty_copy(self) -> Self:
        """Return a copy with no rows, whose tables are large enough for any pass of the same shape."""
        other = copy.copy(self)
        sizes = zip(self.tables, self._capacities, strict=True)
        other.tables, other._held = [table.new_zeros(capacity, *table.shape[1:]) for table, capacity in sizes], None
        return other

    def attend(self, group: int, layer: int, qkv: Tensor, weights: AttentionWeights, stores_kv: bool = True) -> Tensor:
        (spec, layout), (words, rotary) = self._groups[group], self.tables[2 * group : 2 * group + 2]
        tokens = len(qkv)
        heads = spec.heads + 2 * spec.kv_heads * stores_kv
        tile, split, columns = _tile_sizes(layout)
        assert qkv.shape[1] == heads * spec.head_dim and qkv.is_contiguous() and tokens <= self.tokens
        tiles = words[self.tokens * _TOKEN_WORDS :]
        tables = tiles[self._tiles[group] * _TILE_WORDS :]
        stored = getattr(tl, str(layout.dtype).removeprefix("torch."))
        shape = stored, spec.heads, spec.kv_heads, spec.head_dim, layout.width
        out = qkv.new_empty(tokens, spec.heads * spec.head_dim)
        queries, partial = torch.empty_like(out, dtype=_computed_dtype(layout)), out.new_empty(_LANES * out.numel())
        statistics = out.new_empty(tokens, spec.heads, _LANES, 2)
        constants = (*shape, len(spec.frequencies), spec.rotary_rows, spec.value_norm, columns)
        attention.place[tokens, heads](
            qkv,
            weights.q_norm,
            weights.k_norm,
            rotary,
            words,
            queries,
            layer,
            spec.eps,
            *constants,
            num_warps=1,
            **UNFUSED,
        )
        attention.attend[self._tiles[group], spec.kv_heads, _LANES](
            *(queries, tiles, tables, partial, statistics, layer, spec.scale),
            *(*shape, spec.window, spec.soft_cap, tile, split, columns),
            num_stages=2 if split * columns * queries.itemsize <= 1 << 14 else 1,
            **UNFUSED,
        )
        attention.merge[tokens, spec.heads](
            partial,
            statistics,
            weights.sinks,
            words,
            out,
            spec.head_dim,
            spec.window,
            split,
            columns,
            num_warps=1,
            **UNFUSED,
        )
        return out

    def delta_net(self, layer: int, x: Tensor, weights: DeltaNetWeights) -> Tensor:
        assert self._deltanet
        (spec, layers), rows = self._deltanet, self.tables[-1]
        assert x.shape[1] == spec.width and x.is_contiguous() and weights.convolution.is_contiguous()
        out, values = x.new_zeros(len(x), spec.value_heads * spec.value_dim), min(32, next_power_of_2(spec.value_dim))
        deltanet.recur[len(rows) // _ROW_WORDS, spec.value_heads, cdiv(spec.value_dim, values)](
            x, rows, *weights, out, layer, layers, spec, next_power_of_2(spec.key_dim), values, **UNFUSED
        )
        return out
