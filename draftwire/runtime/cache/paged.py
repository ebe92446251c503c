"""A row's paged KV cache. Copies of a row share its pages."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.cache.state import PAGE_TOKENS, pages_for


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
        """Return what it holds from `start` up to `length`, as `KVLayout.read` gives it."""
        first_page, skipped = divmod(max(0, start - self.start), PAGE_TOKENS)
        pages = self._pages[first_page : pages_for(length - self.start)] or [self.layout.new_page()]
        positions = slice(skipped, length - self.start - first_page * PAGE_TOKENS)
        return {name: each[..., positions, :].contiguous().cpu() for name, each in self.layout.read(pages).items()}

    def append(self, length: int, tensors: Mapping[str, Tensor]) -> None:
        """Write what `tensors` gave, from position `length` on."""
        layout, count = self.layout, tensors["keys"].shape[-2]
        fits = tensors["keys"].shape == tensors["values"].shape == (layout.layers, layout.heads, count, layout.head_dim)
        require(fits and tensors["keys"].dtype == layout.dtype, "the KV state has another shape")
        layout.write(self.extend(length, count, 0).pages, length - self.start, tensors)

    def load(self, length: int, tensors: Mapping[str, Tensor]) -> None:
        """Fill an empty window with what `tensors` gave."""
        self.start = length - tensors["keys"].shape[-2]
        is_whole = self.start >= 0 and self.start % PAGE_TOKENS == 0 and self.min_rollback_length <= length
        require(is_whole, "the KV state has another shape")
        self.append(self.start, tensors)
