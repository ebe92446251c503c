"""Allocates KV pages on a device from slabs. A page never moves, so growing copies nothing and changes no address."""

import functools
import weakref

import torch
from torch import Tensor

from draftwire.runtime.cache.kv_layout import KVLayout

_SLAB_BYTES = 16 << 20  # at most, unless it is reserved or one page is larger


class PagePool:
    def __init__(self, layout: KVLayout) -> None:
        self._shape, self._dtype, self._device = layout.page_shape, layout.dtype, layout.device
        self._step = max(1, _SLAB_BYTES // layout.page_bytes)
        self.size = 0
        self.free: list[tuple[Tensor, int]] = []

    def grow(self, size: int) -> None:
        if size > self.size:
            slab = torch.empty((size - self.size, *self._shape), dtype=self._dtype, device=self._device)
            self.free[:0] = [(slab, index) for index in reversed(range(len(slab)))]
            self.size = size

    def take(self) -> Tensor:
        """Return a page, which goes back to the pool when it is dropped. Its contents are not cleared."""
        if not self.free:
            self.grow(self.size + min(self._step, self.size + 8))
        slab, index = place = self.free.pop()
        page = slab[index]
        weakref.finalize(page, self.free.append, place).atexit = False
        return page


class PooledLayout(KVLayout):
    @functools.cached_property
    def pool(self) -> PagePool:
        return PagePool(self)

    def new_page(self) -> Tensor:
        return self.pool.take()

    def reserve(self, pages: int) -> None:
        self.pool.grow(pages)
