"""A row's keys and values, in pages that copies of the row share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.memory import host_empty

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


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
    def page_bytes(self) -> int:
        return self.layers * self.heads * 2 * self.width * PAGE_TOKENS * self.dtype.itemsize

    def new_page(self) -> Tensor:
        shape = (self.layers, self.heads, 2, self.width * PAGE_TOKENS)
        if self.device.type == "cpu":
            return host_empty(shape, self.dtype)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def views(self, page: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values of a page or of some of its layers, each [..., heads, PAGE_TOKENS, head_dim]."""
        keys = page[..., 0, :].unflatten(-1, (self.width, PAGE_TOKENS)).transpose(-1, -2)
        values = page[..., 1, :].unflatten(-1, (PAGE_TOKENS, self.width))
        return keys[..., : self.head_dim], values[..., : self.head_dim]


class KVCache:
    """The state after `length` tokens. Rolling back is shortening; a page goes when no cache holds it."""

    def __init__(self, layout: KVLayout) -> None:
        self.layout = layout
        self.length = 0
        self.pages: list[Tensor] = []
        self._shared = 0  # this many leading pages may be held by another cache too, and are never written

    @property
    def nbytes(self) -> int:
        return len(self.pages) * self.layout.page_bytes

    def truncate(self, length: int) -> None:
        self.length = min(self.length, length)
        del self.pages[pages_for(self.length) :]
        self._shared = min(self._shared, len(self.pages))

    def fork(self, length: int) -> "KVCache":
        """A cache of at most `length` tokens that costs no copy until one of the two grows."""
        twin = KVCache(self.layout)
        twin.length = min(self.length, length)
        twin.pages = self.pages[: pages_for(twin.length)]
        twin._shared = len(twin.pages)
        self._shared = max(self._shared, twin._shared)
        return twin

    def make_room(self, count: int) -> None:
        """Makes the next `count` slots writable."""
        current = self.length // PAGE_TOKENS
        if current < self._shared:
            self.pages[current] = self.layout.new_page().copy_(self.pages[current])
            self._shared = current
        while len(self.pages) < pages_for(self.length + count):
            self.pages.append(self.layout.new_page())

    def read(self, layers: int | slice, length: int) -> tuple[Tensor, Tensor]:
        """Copies of the first keys and values, each [..., heads, length, head_dim]."""
        keys, values = zip(*(self.layout.views(page[layers]) for page in self.pages[: pages_for(length)]), strict=True)
        return torch.cat(keys, dim=-2)[..., :length, :], torch.cat(values, dim=-2)[..., :length, :]

    def write(self, layers: int | slice, keys: Tensor, values: Tensor) -> None:
        """Fills the slots after `length`, which `make_room` has prepared."""
        done, count = 0, keys.shape[-2]
        while done < count:
            page, slot = divmod(self.length + done, PAGE_TOKENS)
            step = min(PAGE_TOKENS - slot, count - done)
            for view, new in zip(self.layout.views(self.pages[page][layers]), (keys, values), strict=True):
                view[..., slot : slot + step, :] = new[..., done : done + step, :]
            done += step

    @classmethod
    def from_tensors(cls, layout: KVLayout, keys: Tensor, values: Tensor) -> "KVCache":
        shape = (layout.layers, layout.heads, keys.shape[-2], layout.head_dim)
        require(keys.shape == values.shape == shape and keys.dtype == layout.dtype, "the KV state has another shape")
        cache = cls(layout)
        cache.make_room(shape[2])
        cache.write(slice(None), keys, values)
        cache.length = shape[2]
        return cache
