"""A row's cache in the native decoder: KV pages for each kind of attention, and recurrent state.

Sliding windows and recurrent state can roll back only a few tokens. Together they are the cache's snapshot.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.cache.paged import PagedRow, PageTable
from draftwire.runtime.cache.recurrent import RecurrentLayout, RecurrentRow, RecurrentState
from draftwire.runtime.cache.state import PAGE_TOKENS, Cache, CacheFootprint

MAX_ROLLBACK = 72
"""How far a window or recurrent state can roll back: two of the longest drafts, as lookahead makes, and a few more."""
PROMPT_END_ROLLBACK = 16
"""How far they can roll back from the end of a prompt. A template may open the same turn differently next time."""

CachePart = PageTable | RecurrentState


class PageGroup(NamedTuple):
    layout: KVLayout
    window: int  # 0 if no page is ever freed
    blocks: Sequence[int]  # the model's layer behind each layer of a page


@dataclass(frozen=True)
class StateLayout:
    groups: Sequence[PageGroup]
    recurrent: RecurrentLayout | None

    @functools.cached_property
    def footprint(self) -> CacheFootprint:
        windowed = [(group.layout.page_bytes, group.window) for group in self.groups if group.window]
        return CacheFootprint(
            token_bytes=sum(group.layout.page_bytes for group in self.groups) // PAGE_TOKENS,
            row_bytes=self.recurrent.nbytes(MAX_ROLLBACK) if self.recurrent else 0,
            dtype=self.groups[0].layout.dtype,
            windows=tuple((page // PAGE_TOKENS, n + MAX_ROLLBACK + 2 * PAGE_TOKENS) for page, n in windowed),
            croppable=not (windowed or self.recurrent),
        )

    def new_parts(self) -> list[CachePart]:
        pages = [PageTable(group.layout, group.window) for group in self.groups]
        return [*pages, RecurrentState(self.recurrent)] if self.recurrent else [*pages]


def _numbered(parts: Mapping[int, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{index}.{name}": tensor for index, part in parts.items() for name, tensor in part.items()}


def _of_part(tensors: Mapping[str, Tensor], index: int) -> dict[str, Tensor]:
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{index}.")}


class NativeCache(Cache):
    def __init__(self, layout: StateLayout) -> None:
        super().__init__()
        self.layout, self._parts = layout, layout.new_parts()

    @property
    def min_rollback_length(self) -> int:
        return max(part.min_rollback_length for part in self._parts)

    @property
    def _full_tables(self) -> dict[int, PageTable]:
        """The parts that keep every position, by their index. The others make up the snapshot."""
        return {at: part for at, part in enumerate(self._parts) if isinstance(part, PageTable) and not part.window}

    def buffers(self) -> dict[int, int]:
        buffers = super().buffers()
        for part in self._parts:
            buffers |= part.buffers()
        return buffers

    def truncate(self, length: int) -> None:
        super().truncate(length if length >= self.min_rollback_length else 0)
        if not self.length:
            self._parts = self.layout.new_parts()
        for part in self._parts:
            part.truncate(self.length)

    def _share(self, other: Self, length: int) -> None:
        other._parts = [part.fork(length) for part in self._parts]

    def share_pages(self, other: Self, length: int) -> None:
        """Drop its own pages for those of a cache with the same first `length` tokens. Both caches must be forks."""
        for own, theirs in zip(self._full_tables.values(), other._full_tables.values(), strict=True):
            own.share_pages(theirs, length)

    def extend(self, count: int, num_logits: int, min_rollback_length: int | None) -> list[PagedRow | RecurrentRow]:
        """Add `count` positions for the caller to fill. The other two arguments are those of `RowInput`."""
        end = self.length + count
        min_rollback_length = end - num_logits if min_rollback_length is None else min_rollback_length
        is_prefill = not num_logits or count - num_logits > 1  # a drafter that is decoding reads one token extra
        if is_prefill:
            min_rollback_length = min(min_rollback_length, end - num_logits - PROMPT_END_ROLLBACK)
        min_rollback_length = min(max(min_rollback_length, end - MAX_ROLLBACK), end)
        rows = [part.extend(self.length, count, min_rollback_length) for part in self._parts]
        self.length = end
        return rows

    def page_tensors(self, start: int, end: int) -> dict[str, Tensor]:
        """Return some positions of the parts that keep them all. Each tensor's name starts with its part's index."""
        return _numbered({index: table.tensors(end, start) for index, table in self._full_tables.items()})

    def snapshot_tensors(self) -> dict[str, Tensor]:
        """Return the windows and the recurrent state, named in the same way."""
        parts = {index: part for index, part in enumerate(self._parts) if index not in self._full_tables}
        return _numbered({index: part.tensors(self.length) for index, part in parts.items()})

    def tensors(self) -> Mapping[str, Tensor]:
        return self.page_tensors(0, self.length) | self.snapshot_tensors() | {"length": torch.tensor(self.length)}

    def load_pages(self, tensors: Mapping[str, Tensor], offset: int, count: int) -> None:
        """Append `count` positions of `page_tensors`, from `offset` on. Any snapshot must be loaded last."""
        for index, table in self._full_tables.items():
            part = _of_part(tensors, index)
            table.append(self.length, {name: tensor.narrow(-2, offset, count) for name, tensor in part.items()})
        self.length += count

    def load_snapshot(self, tensors: Mapping[str, Tensor], length: int) -> None:
        """Take the `snapshot_tensors` of a cache of `length` tokens, rolled back to the positions that are loaded."""
        for index, part in enumerate(self.layout.new_parts()):
            if index not in self._full_tables:
                part.load(length, _of_part(tensors, index))
                require(part.min_rollback_length <= self.length, "the snapshot cannot roll back so far")
                part.truncate(self.length)
                self._parts[index] = part

    @classmethod
    def load(cls, layout: StateLayout, tensors: Mapping[str, Tensor]) -> "NativeCache":
        if "keys" in tensors:  # format version 1 could hold all layers in one pair of tensors, in the model's order
            layers = sum(len(group.blocks) for group in layout.groups)
            fits = not layout.recurrent and len(tensors["keys"]) == len(tensors["values"]) == layers
            require(fits, "the KV state has another shape")
            groups = [{half: tensors[half][list(each.blocks)] for half in ("keys", "values")} for each in layout.groups]
            tensors = _numbered(dict(enumerate(groups))) | {"length": torch.tensor(tensors["keys"].shape[-2])}
        cache, length = cls(layout), int(tensors["length"])
        cache.load_pages(tensors, 0, length)
        cache.load_snapshot(tensors, length)
        return cache
