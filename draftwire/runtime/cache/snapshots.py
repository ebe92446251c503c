"""A row's state in transformers' own cache. It rolls back by restoring an earlier snapshot and replaying tokens."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from draftwire.runtime.cache.state import Cache

_SNAPSHOT_SPACING = 40  # more than the longest draft, so that no rollback goes past two spaced snapshots
MAX_SNAPSHOTS = 4
"""The most copies of recurrent state that a row holds."""


class _Snapshot(NamedTuple):
    length: int
    state: Any  # never changed, so that forks can share it
    nbytes: int


class SnapshotCache(Cache):
    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self._snapshots: list[_Snapshot] = []
        self.croppable = True

    @property
    def min_rollback_length(self) -> int:
        return 0 if self.croppable else self.length

    def buffers(self) -> dict[int, int]:
        return super().buffers() | {id(snapshot): snapshot.nbytes for snapshot in self._snapshots}

    def truncate(self, length: int) -> None:
        super().truncate(length)
        del self.tokens[self.length :]
        if not (self.croppable and self.length):
            self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.length <= self.length]

    def _share(self, other: Self, length: int) -> None:
        other.tokens = self.tokens[:length]

    def checkout(self) -> tuple[Any, list[int]]:
        """Return a copy of the latest state, or None if there is none, and the row's tokens that it has not run."""
        if not self._snapshots:
            return None, list(self.tokens)
        length, state, _ = self._snapshots[-1]
        state = copy.deepcopy(state)
        if length > self.length:
            state.crop(self.length - length)
        return state, self.tokens[length:]

    def save(self, state: Any, tokens: Sequence[int] = ()) -> None:
        """Store the state that has run the row's tokens and then these."""
        self.tokens += tokens
        self.length = len(self.tokens)
        self.croppable = type(state) is DynamicCache and all(type(layer) is DynamicLayer for layer in state.layers)
        snapshots = [*self._snapshots, _Snapshot(self.length, state, state_bytes(state))]
        # The two newest undo a verify pass. A drafter undoes several passes, and needs the spaced ones.
        spaced = {snapshot.length // _SNAPSHOT_SPACING: snapshot.length for snapshot in reversed(snapshots)}
        kept = {*sorted(spaced.values())[-2:], *(snapshot.length for snapshot in snapshots[-2:])}
        self._snapshots = snapshots[-1:] if self.croppable else [each for each in snapshots if each.length in kept]


def state_bytes(state: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(state, set()))


def _tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for inner in value if isinstance(value, list | tuple) else fields.values():
        yield from _tensors(inner, seen)
