"""Attention for all the rows of a pass in torch ops. Its shapes come from a few sizes, and its data from tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from draftwire.runtime.backends.ops import Attention
from draftwire.runtime.cache.page_pool import BLANK, SINK, PooledLayout
from draftwire.runtime.cache.paged import PAGE_TOKENS, KVCache, pages_for
from draftwire.sources.config import DecoderConfig

SHORT_TOKENS = 64
"""Rows that add no more than this attend together. Each longer one would make the others' padding costly."""


class Block(NamedTuple):
    """Rows that attend in one call, padded to the same queries and pages."""

    rows: int
    queries: int
    pages: int


class Shape(NamedTuple):
    tokens: int
    blocks: tuple[Block, ...]

    @property
    def sizes(self) -> list[int]:
        """Of the parts of `PagedAttention.indices`."""
        per_block = ((rows * queries, rows * queries, rows * pages) for rows, queries, pages in self.blocks)
        return [self.tokens] * 3 + [size for sizes in per_block for size in sizes]


def _padded(values: Sequence[int], size: int, filler: int = 0) -> list[int]:
    return [*values, *[filler] * (size - len(values))]


def plan(
    layout: PooledLayout, rows: Sequence[tuple[KVCache, int]], round_up: Callable[[int], int]
) -> tuple[Shape, Tensor]:
    """For each token its page, slot and place among the outputs; for each block its queries, positions and pages."""
    tables = [[layout.pool.index(page) for page in cache.pages[: pages_for(cache.length + n)]] for cache, n in rows]
    spans = [range(cache.length, cache.length + count) for cache, count in rows]
    pages = [table[at // PAGE_TOKENS] for table, span in zip(tables, spans, strict=True) for at in span]
    slots = [at % PAGE_TOKENS for span in spans for at in span]
    firsts = [sum(map(len, spans[:row])) for row in range(len(rows))]
    short = [row for row, span in enumerate(spans) if len(span) <= SHORT_TOKENS]
    tokens, blocks, tail, outputs = round_up(len(slots)), [], [], 0
    places = [0] * tokens
    for members in filter(None, [short, *([row] for row in range(len(rows)) if row not in short)]):
        longest, widest = max(len(spans[row]) for row in members), max(len(tables[row]) for row in members)
        block = Block(*map(round_up if members is short else int, (len(members), longest, widest)))
        queries: list[int] = []
        positions, table = [], []
        for row in members:
            own, place = range(firsts[row], firsts[row] + len(spans[row])), outputs + len(queries)
            places[own.start : own.stop] = range(place, place + len(own))
            queries += _padded(own, block.queries)
            positions += _padded(spans[row], block.queries)
            table += _padded(tables[row], block.pages, BLANK)
        size = block.rows * block.queries
        tail += [*_padded(queries, size), *_padded(positions, size), *_padded(table, block.rows * block.pages, BLANK)]
        blocks.append(block)
        outputs += size
    indices = [*_padded(pages, tokens, SINK), *_padded(slots, tokens), *places, *tail]
    return Shape(tokens, tuple(blocks)), torch.tensor(indices)


@dataclass
class PagedAttention(Attention):
    """It reads no tensor on the host, so a CUDA graph can record it and replay it on new `indices` and `rotary`."""

    config: DecoderConfig
    layout: PooledLayout
    shape: Shape
    indices: Tensor
    rotary: Tensor
    _masks: dict[tuple[int, int], Tensor] = field(default_factory=dict, init=False)

    def _rotate(self, x: Tensor, norm: Tensor | None) -> Tensor:
        if norm is not None:
            x = functional.rms_norm(x, norm.shape, norm, self.config.norm_eps)
        (a, b), (cos, sin) = x.chunk(2, dim=-1), self.rotary[: len(x), :, None].unbind(dim=1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    def __call__(self, layer: int, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None) -> Tensor:
        config, count = self.config, len(qkv)
        if layer == 0:
            self._masks.clear()
        heads = qkv.unflatten(1, (-1, config.head_dim))
        queries, keys, values = heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], dim=1)
        pages, slots, places, *rest = self.indices.split_with_sizes(self.shape.sizes)
        stores = self.layout.views(self.layout.pool.data[:, layer])  # each [pages, heads, slots, head_dim]
        for store, new in zip(stores, (self._rotate(keys, k_norm), values), strict=True):
            store[pages[:count], :, slots[:count]] = new.to(store.dtype)
        dtype = torch.float32 if qkv.device.type == "cpu" else self.layout.dtype
        queries = self._rotate(queries, q_norm).to(dtype).unflatten(1, (config.kv_heads, -1))
        outputs = []
        for number, block in enumerate(self.shape.blocks):
            chosen, positions, table = (part.view(block.rows, -1) for part in rest[3 * number : 3 * number + 3])
            # The heads that share keys attend as one longer run of queries, so that the keys are read once.
            runs = queries[chosen].permute(0, 2, 3, 1, 4).flatten(2, 3)
            past = [store[table].transpose(1, 2).flatten(2, 3).to(dtype).contiguous() for store in stores]
            mask = self._mask(number, config.windows[layer], positions, block.pages * PAGE_TOKENS)
            mixed = functional.scaled_dot_product_attention(runs, past[0], past[1], mask)
            outputs.append(mixed.unflatten(2, (-1, block.queries)).permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(1))
        return torch.cat(outputs)[places[:count]].float()

    def _mask(self, block: int, window: int, positions: Tensor, slots: int) -> Tensor:
        if (block, window) not in self._masks:
            distance = positions[:, None, :, None] - torch.arange(slots, device=positions.device)
            visible = (distance >= 0) & (distance < (window or slots))
            self._masks[block, window] = visible.repeat(1, 1, self.config.heads // self.config.kv_heads, 1)
        return self._masks[block, window]
