"""A row's state in the native decoder: pages for each kind of attention, and recurrent state.

Windows and recurrent state can be rolled back only to a floor, which follows the row. Behind it there is one more
place to go back to, the anchor: the end of the last prefill, which is where a next chat turn leaves this one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.cache.paged import KVLayout, PagedRow, Pages
from draftwire.runtime.cache.recurrent import RecurrentLayout, RecurrentRow, RecurrentState
from draftwire.runtime.cache.state import PAGE_TOKENS, Cache, Footprint

MAX_ROLLBACK = 72
"""The most tokens that the floor trails by: two of the longest drafts, as lookahead makes, and a few more."""
REWRITTEN = 16
"""The last tokens of a prompt that the anchor can undo. A template may open the same turn differently next time."""

Part = Pages | RecurrentState


class PageGroup(NamedTuple):
    layout: KVLayout
    window: int  # 0 if no page is ever freed
    blocks: Sequence[int]  # the model's layer behind each layer of a page


@dataclass(frozen=True)
class StateLayout:
    groups: Sequence[PageGroup]
    recurrent: RecurrentLayout | None

    @property
    def footprint(self) -> Footprint:
        """The row and its anchor each hold a window, and the page that they part in is held twice."""
        windowed = [(group.layout.page_bytes, group.window) for group in self.groups if group.window]
        return Footprint(
            token_bytes=sum(group.layout.page_bytes for group in self.groups) // PAGE_TOKENS,
            row_bytes=sum(page for page, _ in windowed)
            + (2 * self.recurrent.nbytes(MAX_ROLLBACK) if self.recurrent else 0),
            dtype=self.groups[0].layout.dtype,
            windows=tuple((page // PAGE_TOKENS, 2 * (n + MAX_ROLLBACK + 2 * PAGE_TOKENS)) for page, n in windowed),
        )

    def new_parts(self) -> list[Part]:
        pages = [Pages(group.layout, group.window) for group in self.groups]
        return [*pages, RecurrentState(self.recurrent)] if self.recurrent else [*pages]


class _Anchor(NamedTuple):
    length: int
    floor: int
    parts: dict[int, Part]  # those that forget, by their place; never extended, so forks share them


def _forks(parts: dict[int, Part], length: int) -> dict[int, Part]:
    return {place: part.fork(length) for place, part in parts.items()}


class NativeCache(Cache):
    def __init__(self, layout: StateLayout) -> None:
        super().__init__()
        self.layout, self._parts = layout, layout.new_parts()
        self._anchor: _Anchor | None = None
        self._prefilling = False

    @property
    def _floor(self) -> int:
        return max(part.floor for part in self._parts)

    @property
    def nbytes(self) -> int:
        parts = [*self._parts, *(self._anchor.parts.values() if self._anchor else ())]
        return super().nbytes + sum({id(each): each.nbytes for part in parts for each in part.held()}.values())

    def reach(self, length: int) -> int:
        if length >= self._floor:
            return min(length, self.length)
        return min(length, self._anchor.length) if self._anchor and length >= self._anchor.floor else 0

    def truncate(self, length: int) -> None:
        super().truncate(length := self.reach(length))
        if (anchor := self._anchor) and length < anchor.length:
            usable = length and length >= anchor.floor
            self._anchor = anchor._replace(length=length, parts=_forks(anchor.parts, length)) if usable else None
        if not length:
            self._parts = self.layout.new_parts()
        elif anchor and length < self._floor:
            for place, part in _forks(anchor.parts, length).items():
                self._parts[place] = part
        for part in self._parts:
            part.truncate(length)
        self.croppable = not self._floor

    def _share(self, twin: Self, length: int) -> None:
        twin._parts = [part.fork(length) for part in self._parts]

    def extend(self, count: int, wanted: int, settled: int | None) -> list[PagedRow | RecurrentRow]:
        """Adds `count` positions, for the caller to fill. The other two numbers are those of an `RowInput`."""
        prefilling = not wanted or count - wanted > 1  # a drafter that is decoding reads one token extra
        if self._prefilling and not prefilling:
            forgetful = {at: part for at, part in enumerate(self._parts) if not isinstance(part, Pages) or part.window}
            self._anchor = _Anchor(self.length, self._floor, _forks(forgetful, self.length)) if forgetful else None
        end = self.length + count
        settled = end - wanted if settled is None else settled
        if prefilling:
            settled = min(settled, end - wanted - REWRITTEN)
        rows = [part.extend(self.length, count, min(max(settled, end - MAX_ROLLBACK), end)) for part in self._parts]
        self.length, self._prefilling, self.croppable = end, prefilling, not self._floor
        return rows

    def tensors(self) -> Mapping[str, Tensor]:
        """Each part's under its place. One set of pages that holds the whole row needs no more than its own two."""
        parts = [part.tensors(self.length) for part in self._parts]
        if len(parts) == 1 and self.croppable:
            return parts[0]
        named = {f"{place}.{name}": tensor for place, part in enumerate(parts) for name, tensor in part.items()}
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
            prefixes = (f"{place}." for place in range(len(cache._parts)))
            stored = [{k.removeprefix(at): v for k, v in tensors.items() if k.startswith(at)} for at in prefixes]
        for part, own in zip(cache._parts, stored, strict=True):
            part.load(cache.length, own)
        cache.croppable, cache._prefilling = not cache._floor, True
        return cache
