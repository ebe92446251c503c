"""KV pages as rows of one tensor, so that torch ops can reach those of many rows in one call."""

import functools
import math
import weakref

import torch
from torch import Tensor

from draftwire.runtime.cache.paged import KVLayout

BLANK, SINK = 0, 1
"""Pages that no row holds: padding reads zeros from the first, and writes to the second."""


class PagePool:
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.data = torch.zeros((2, *shape), dtype=dtype, device=device)
        self._size = math.prod(shape)
        self._free: list[int] = []
        self._held: dict[int, weakref.ref[Tensor]] = {}

    def index(self, page: Tensor) -> int:
        return int(page.storage_offset()) // self._size

    def _point(self, page: Tensor, index: int) -> Tensor:
        return page.set_(self.data.untyped_storage(), index * self._size, self.data.shape[1:])  # type: ignore[call-overload,no-any-return]

    def grow(self, pages: int) -> None:
        """Moves to a larger tensor. The pages that rows hold move with it."""
        old = self.data
        if pages > len(old):
            self.data = old.new_empty((pages, *old.shape[1:]))
            self.data[: len(old)] = old
            self._free[:0] = reversed(range(len(old), pages))
            for index, reference in self._held.items():
                if (page := reference()) is not None:
                    self._point(page, index)

    def take(self) -> Tensor:
        """A page that returns to the pool when it is dropped. It is zeroed: a mask does not hide a NaN."""
        if not self._free:
            self.grow(len(self.data) * 3 // 2 + 8)
        index = self._free.pop()
        page = self._point(self.data.new_empty(0), index).zero_()
        self._held[index] = weakref.ref(page, lambda _: self._free.append(index))
        return page


class PooledLayout(KVLayout):
    @functools.cached_property
    def pool(self) -> PagePool:
        return PagePool(self.page_shape, self.dtype, self.device)

    def new_page(self) -> Tensor:
        return self.pool.take()

    def reserve(self, pages: int) -> None:
        self.pool.grow(pages + 2)
