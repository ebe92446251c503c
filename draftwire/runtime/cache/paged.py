"""A row's paged KV cache. Copies of a row share its pages."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.cache.state import PAGE_TOKENS, pages_for
from draftwire.runtime.memory import host_empty


@dataclass(frozen=True)
class KVLayout:
    """A page is [layers, heads, 2, width * PAGE_TOKENS], with keys stored token-minor and values token-major."""

    layers: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @property
    def width(self) -> int:
        return pages_for(self.head_dim) * PAGE_TOKENS

    @property
    def page_shape(self) -> tuple[int, ...]:
        return self.layers, self.heads, 2, self.width * PAGE_TOKENS

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * self.dtype.itemsize

    def new_page(self) -> Tensor:
        return host_empty(self.page_shape, self.dtype)

    def reserve(self, pages: int) -> None:
        """Do nothing: pages on the host are allocated one by one."""

    def views(self, page: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values of a page or of some of its layers, each [..., heads, PAGE_TOKENS, head_dim]."""
        keys = page[..., 0, :].unflatten(-1, (self.width, PAGE_TOKENS)).transpose(-1, -2)
        values = page[..., 1, :].unflatten(-1, (PAGE_TOKENS, self.width))
        return keys[..., : self.head_dim], values[..., : self.head_dim]


class PagedRow(NamedTuple):
    """One row's part of a pass: `count` tokens from position `length` on. Position p is in slot p - `start`."""

    pages: Sequence[Tensor]  # up to the one that the last new token goes to
    start: int  # a whole number of pages, which no query of this pass sees
    length: int
    count: int  # type: ignore[assignment]


class PageTable:
    """A row's pages of one layout, from position `start` on. A page is freed when no row holds it."""

    def __init__(self, layout: KVLayout, window: int) -> None:
        self.layout, self.window, self.start = layout, window, 0
        self._pages: list[Tensor] = []
        self._num_shared = 0  # this many leading pages may be held by another row too, and are never written

    @property
    def min_rollback_length(self) -> int:
        """The first position whose whole window is still held."""
        return self.start and self.start + self.window - 1

    def buffers(self) -> dict[int, int]:
        return dict.fromkeys(map(id, self._pages), self.layout.page_bytes)

    def truncate(self, length: int) -> None:
        del self._pages[pages_for(length - self.start) :]
        self._num_shared = min(self._num_shared, len(self._pages))

    def fork(self, length: int) -> "PageTable":
        other = copy.copy(self)
        other._pages = self._pages[: pages_for(max(0, length - self.start))]
        other._num_shared = len(other._pages)
        self._num_shared = max(self._num_shared, other._num_shared)
        return other

    def share_pages(self, other: "PageTable", length: int) -> None:
        """Take the full pages of a table that has the same first `length` positions. Both tables must be forks."""
        count = length // PAGE_TOKENS
        self._pages[:count] = other._pages[:count]

    def extend(self, length: int, count: int, min_length: int) -> PagedRow:
        """Make the next `count` slots writable, and free the pages that no position from `min_length` on attends to."""
        pages, current = self._pages, (length - self.start) // PAGE_TOKENS
        if current < self._num_shared:
            pages[current] = self.layout.new_page().copy_(pages[current])
            self._num_shared = current
        while len(pages) < pages_for(length + count - self.start):
            pages.append(self.layout.new_page())
        row = PagedRow(pages, self.start, length, count)
        num_freed = max(0, min_length - self.window + 1 - self.start) // PAGE_TOKENS if self.window else 0
        self._pages, self._num_shared = pages[num_freed:], max(0, self._num_shared - num_freed)
        self.start += num_freed * PAGE_TOKENS
        return row

    def tensors(self, length: int, start: int = 0) -> dict[str, Tensor]:
        """Return its keys and values from `start` up to `length`, each [layers, heads, positions, dim]."""
        first_page, skipped = divmod(max(0, start - self.start), PAGE_TOKENS)
        pages = self._pages[first_page : pages_for(length - self.start)] or [self.layout.new_page()]
        positions = slice(skipped, length - self.start - first_page * PAGE_TOKENS)
        halves = zip(*map(self.layout.views, pages), strict=True)
        keys, values = (torch.cat(half, dim=-2)[..., positions, :].contiguous().cpu() for half in halves)
        return {"keys": keys, "values": values}

    def append(self, length: int, keys: Tensor, values: Tensor) -> None:
        """Write keys and values, shaped as `tensors` gives them, from position `length` on."""
        layout, count = self.layout, keys.shape[-2]
        fits = keys.shape == values.shape == (layout.layers, layout.heads, count, layout.head_dim)
        require(fits and keys.dtype == values.dtype == layout.dtype, "the KV state has another shape")
        pages, written = self.extend(length, count, 0).pages, 0
        while written < count:
            page, slot = divmod(length + written - self.start, PAGE_TOKENS)
            size = min(PAGE_TOKENS - slot, count - written)
            for view, stored in zip(layout.views(pages[page]), (keys, values), strict=True):
                view[..., slot : slot + size, :] = stored[..., written : written + size, :]
            written += size

    def load(self, length: int, tensors: Mapping[str, Tensor]) -> None:
        """Fill an empty window with what `tensors` gave."""
        self.start = length - tensors["keys"].shape[-2]
        is_whole = self.start >= 0 and self.start % PAGE_TOKENS == 0 and self.min_rollback_length <= length
        require(is_whole, "the KV state has another shape")
        self.append(self.start, tensors["keys"], tensors["values"])
