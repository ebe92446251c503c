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

    def buffers(self) -> list[Tensor]:
        return self._pages

    def truncate(self, length: int) -> None:
        del self._pages[pages_for(length - self.start) :]
        self._num_shared = min(self._num_shared, len(self._pages))

    def fork(self, length: int) -> "PageTable":
        other = copy.copy(self)
        other._pages = self._pages[: pages_for(max(0, length - self.start))]
        other._num_shared = len(other._pages)
        self._num_shared = max(self._num_shared, other._num_shared)
        return other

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

    def tensors(self, length: int) -> dict[str, Tensor]:
        """Return the keys and values, each [layers, heads, positions, head_dim]."""
        halves = zip(*map(self.layout.views, self._pages or [self.layout.new_page()]), strict=True)
        keys, values = (torch.cat(half, dim=-2)[..., : length - self.start, :].contiguous().cpu() for half in halves)
        return {"keys": keys, "values": values}

    def load(self, length: int, tensors: Mapping[str, Tensor]) -> None:
        layout, keys, values = self.layout, tensors["keys"], tensors["values"]
        shape = (layout.layers, layout.heads, keys.shape[-2], layout.head_dim)
        self.start = start = length - shape[2]
        whole = not start or (
            self.window and start > 0 and start % PAGE_TOKENS == 0 and self.min_rollback_length <= length
        )
        fits = keys.shape == values.shape == shape and keys.dtype == layout.dtype
        require(whole and fits, "the KV state has another shape")
        pages = self.extend(start, shape[2], 0).pages
        for page, *stored in zip(pages, keys.split(PAGE_TOKENS, -2), values.split(PAGE_TOKENS, -2), strict=False):
            for view, part in zip(layout.views(page), stored, strict=True):
                view[..., : part.shape[-2], :] = part
