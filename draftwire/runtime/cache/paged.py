"""A row's keys and values, in pages that copies of the row share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.cache.state import PAGE_TOKENS as PAGE_TOKENS
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.cache.state import pages_for as pages_for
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
        """Pages on the host are allocated one by one, so there is nothing to set aside."""

    def views(self, page: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values of a page or of some of its layers, each [..., heads, PAGE_TOKENS, head_dim]."""
        keys = page[..., 0, :].unflatten(-1, (self.width, PAGE_TOKENS)).transpose(-1, -2)
        values = page[..., 1, :].unflatten(-1, (PAGE_TOKENS, self.width))
        return keys[..., : self.head_dim], values[..., : self.head_dim]


class PagedRow(NamedTuple):
    """One row's share of a pass: `count` tokens from position `length` on. Position p is in slot p - `start`."""

    pages: Sequence[Tensor]  # up to the one that the last new token goes to
    start: int  # a whole number of pages, which no query of this pass sees
    length: int
    count: int


class KVCache(Cache):
    """A page goes when no cache holds it."""

    def __init__(self, layout: KVLayout) -> None:
        super().__init__()
        self.layout = layout
        self.pages: list[Tensor] = []
        self._shared = 0  # this many leading pages may be held by another cache too, and are never written

    @property
    def nbytes(self) -> int:
        return super().nbytes + len(self.pages) * self.layout.page_bytes

    def truncate(self, length: int) -> None:
        super().truncate(length)
        del self.pages[pages_for(self.length) :]
        self._shared = min(self._shared, len(self.pages))

    def _share(self, twin: Self, length: int) -> None:
        twin.pages = self.pages[: pages_for(length)]
        twin._shared = len(twin.pages)
        self._shared = max(self._shared, twin._shared)

    def make_room(self, count: int) -> None:
        """Makes the next `count` slots writable."""
        current = self.length // PAGE_TOKENS
        if current < self._shared:
            self.pages[current] = self.layout.new_page().copy_(self.pages[current])
            self._shared = current
        while len(self.pages) < pages_for(self.length + count):
            self.pages.append(self.layout.new_page())

    def tensors(self) -> Mapping[str, Tensor]:
        """Keys and values, each [layers, heads, length, head_dim]."""
        halves = zip(*map(self.layout.views, self.pages), strict=True)
        keys, values = (torch.cat(half, dim=-2)[..., : self.length, :].contiguous().cpu() for half in halves)
        return {"keys": keys, "values": values}

    @classmethod
    def from_tensors(cls, layout: KVLayout, keys: Tensor, values: Tensor) -> "KVCache":
        shape = (layout.layers, layout.heads, keys.shape[-2], layout.head_dim)
        require(keys.shape == values.shape == shape and keys.dtype == layout.dtype, "the KV state has another shape")
        cache = cls(layout)
        cache.make_room(shape[2])
        cache.length = shape[2]
        for page, *stored in zip(cache.pages, keys.split(PAGE_TOKENS, -2), values.split(PAGE_TOKENS, -2), strict=True):
            for view, part in zip(layout.views(page), stored, strict=True):
                view[..., : part.shape[-2], :] = part
        return cache
