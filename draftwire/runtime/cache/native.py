"""A row's cache in the native decoder: KV pages for each kind of attention, and recurrent state.

Sliding windows and recurrent state can roll back only a few tokens. So the cache also keeps a snapshot of them at the
end of the last prefill, which is where the next chat turn parts from this one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.cache.paged import KVLayout, PagedRow, PageTable
from draftwire.runtime.cache.recurrent import RecurrentLayout, RecurrentRow, RecurrentState
from draftwire.runtime.cache.state import PAGE_TOKENS, Cache, CacheFootprint

MAX_ROLLBACK = 72
"""How far a window or recurrent state can roll back: two of the longest drafts, as lookahead makes, and a few more."""
PROMPT_END_ROLLBACK = 16
"""How far the prompt-end snapshot can roll back. A template may open the same turn differently next time."""

CachePart = PageTable | RecurrentState


class PageGroup(NamedTuple):
    layout: KVLayout
    window: int  # 0 if no page is ever freed
    blocks: Sequence[int]  # the model's layer behind each layer of a page


@dataclass(frozen=True)
class StateLayout:
    groups: Sequence[PageGroup]
    recurrent: RecurrentLayout | None

    @property
    def footprint(self) -> CacheFootprint:
        """The memory of a row. It and its snapshot each hold a window, and the page where they part is held twice."""
        windowed = [(group.layout.page_bytes, group.window) for group in self.groups if group.window]
        return CacheFootprint(
            token_bytes=sum(group.layout.page_bytes for group in self.groups) // PAGE_TOKENS,
            row_bytes=sum(page for page, _ in windowed)
            + (2 * self.recurrent.nbytes(MAX_ROLLBACK) if self.recurrent else 0),
            dtype=self.groups[0].layout.dtype,
            windows=tuple((page // PAGE_TOKENS, 2 * (n + MAX_ROLLBACK + 2 * PAGE_TOKENS)) for page, n in windowed),
        )

    def new_parts(self) -> list[CachePart]:
        pages = [PageTable(group.layout, group.window) for group in self.groups]
        return [*pages, RecurrentState(self.recurrent)] if self.recurrent else [*pages]


class _PromptEndSnapshot(NamedTuple):
    length: int
    min_length: int
    parts: dict[int, CachePart]  # windows and recurrent state, by index; never extended, so forks share them


def _forks(parts: dict[int, CachePart], length: int) -> dict[int, CachePart]:
    return {index: part.fork(length) for index, part in parts.items()}


class NativeCache(Cache):
    def __init__(self, layout: StateLayout) -> None:
        super().__init__()
        self.layout, self._parts = layout, layout.new_parts()
        self._snapshot: _PromptEndSnapshot | None = None
        self._prefilling = False

    @property
    def _min_rollback_length(self) -> int:
        return max(part.min_rollback_length for part in self._parts)

    @property
    def nbytes(self) -> int:
        parts = [*self._parts, *(self._snapshot.parts.values() if self._snapshot else ())]
        return super().nbytes + sum({id(each): each.nbytes for part in parts for each in part.buffers()}.values())

    def rollback_length(self, length: int) -> int:
        if length >= self._min_rollback_length:
            return min(length, self.length)
        return min(length, self._snapshot.length) if self._snapshot and length >= self._snapshot.min_length else 0

    def truncate(self, length: int) -> None:
        super().truncate(length := self.rollback_length(length))
        if (snapshot := self._snapshot) and length < snapshot.length:
            usable = length and length >= snapshot.min_length
            self._snapshot = snapshot._replace(length=length, parts=_forks(snapshot.parts, length)) if usable else None
        if not length:
            self._parts = self.layout.new_parts()
        elif snapshot and length < self._min_rollback_length:
            for index, part in _forks(snapshot.parts, length).items():
                self._parts[index] = part
        for part in self._parts:
            part.truncate(length)
        self.croppable = not self._min_rollback_length

    def _share(self, other: Self, length: int) -> None:
        other._parts = [part.fork(length) for part in self._parts]

    def extend(self, count: int, num_logits: int, min_rollback_length: int | None) -> list[PagedRow | RecurrentRow]:
        """Add `count` positions for the caller to fill. The other two arguments are those of `RowInput`."""
        prefilling = not num_logits or count - num_logits > 1  # a drafter that is decoding reads one token extra
        if self._prefilling and not prefilling:
            lossy = {at: part for at, part in enumerate(self._parts) if not isinstance(part, PageTable) or part.window}
            self._snapshot = (
                _PromptEndSnapshot(self.length, self._min_rollback_length, _forks(lossy, self.length))
                if lossy
                else None
            )
        end = self.length + count
        min_rollback_length = end - num_logits if min_rollback_length is None else min_rollback_length
        if prefilling:
            min_rollback_length = min(min_rollback_length, end - num_logits - PROMPT_END_ROLLBACK)
        rows = [
            part.extend(self.length, count, min(max(min_rollback_length, end - MAX_ROLLBACK), end))
            for part in self._parts
        ]
        self.length, self._prefilling, self.croppable = end, prefilling, not self._min_rollback_length
        return rows

    def tensors(self) -> Mapping[str, Tensor]:
        """Return each part's tensors under its index. A single whole page table needs only "keys" and "values"."""
        parts = [part.tensors(self.length) for part in self._parts]
        if len(parts) == 1 and self.croppable:
            return parts[0]
        named = {f"{index}.{name}": tensor for index, part in enumerate(parts) for name, tensor in part.items()}
        return named | {"length": torch.tensor(self.length)}

    @classmethod
    def load(cls, layout: StateLayout, tensors: Mapping[str, Tensor]) -> "NativeCache":
        cache = cls(layout)
        if "keys" in tensors:  # of every layer, in the model's order
            layers = sum(len(group.blocks) for group in layout.groups)
            fits = not layout.recurrent and len(tensors["keys"]) == len(tensors["values"]) == layers
            require(fits, "the KV state has another shape")
            cache.length = tensors["keys"].shape[-2]
            stored = [
                {name: tensors[name][list(group.blocks)] for name in ("keys", "values")} for group in layout.groups
            ]
        else:
            cache.length = int(tensors["length"])
            prefixes = (f"{index}." for index in range(len(cache._parts)))
            stored = [{k.removeprefix(at): v for k, v in tensors.items() if k.startswith(at)} for at in prefixes]
        for part, own in zip(cache._parts, stored, strict=True):
            part.load(cache.length, own)
        cache.croppable, cache._prefilling = not cache._min_rollback_length, True
        return cache
