"""The interface of a row's cache, whatever kind of model keeps it."""

import bisect
import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from draftwire.errors import Code, DraftwireError
from draftwire.runtime.cache.tap_log import TapLog

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Cache(ABC):
    """One row's state after `length` tokens. `truncate` rolls it back."""

    def __init__(self) -> None:
        self.length = 0
        self.states = TapLog()
        """To tap layers, put a log that names them here while the cache is empty."""

    @property
    @abstractmethod
    def min_rollback_length(self) -> int:
        """The least length that it can roll back to without recomputing."""

    def buffers(self) -> dict[int, int]:
        """Return the bytes of each object that it holds, by the object's id. Forks share objects."""
        return self.states.buffers()

    @property
    def nbytes(self) -> int:
        return sum(self.buffers().values())

    def truncate(self, length: int) -> None:
        """Roll back to `length`, or further if the state for that length is gone."""
        self.length = min(self.length, length)
        self.states.truncate(self.length)

    def fork(self, length: int) -> Self:
        """Return a copy-on-write copy of at most `length` tokens."""
        other = copy.copy(self)
        other.states = self.states.fork()
        self._share(other, min(self.length, length))
        other.truncate(length)
        return other

    @abstractmethod
    def _share(self, other: Self, length: int) -> None:
        """Make a shallow copy safe to change independently of this cache."""

    def tensors(self) -> Mapping[str, Tensor] | None:
        """Return the state as host tensors for `CacheSource.load_cache`, or None if it cannot be saved."""
        return None


@dataclass(frozen=True)
class CacheFootprint:
    """The memory of a row's cache. `row_bytes` and `token_bytes` give a linear bound, and `nbytes` a closer one."""

    token_bytes: int
    row_bytes: int
    dtype: torch.dtype
    windows: tuple[tuple[int, int], ...] = ()  # parts of `token_bytes`, each with the most tokens that it is paid for
    croppable: bool = True  # a row can roll back to any length, so a cached one serves all its prefixes

    @property
    def page_bytes(self) -> int:
        return self.token_bytes * PAGE_TOKENS

    def nbytes(self, tokens: int) -> int:
        """Return the most bytes that a row of this length holds between passes."""
        slots = pages_for(tokens) * PAGE_TOKENS
        freed = sum(each * max(0, slots - most) for each, most in self.windows)
        return tokens and self.row_bytes + self.token_bytes * slots - freed

    def longest(self, nbytes: int) -> int:
        """Return the length of the longest row that fits in `nbytes`."""
        return bisect.bisect_right(range(1, sys.maxsize), nbytes, key=self.nbytes)


class CacheSource(ABC):
    footprint: CacheFootprint
    max_context: int

    @abstractmethod
    def new_cache(self) -> Cache: ...

    def reserve(self, nbytes: int) -> None:
        """Preallocate this much cache, on a device where memory could otherwise run out later."""

    def load_cache(self, tensors: Mapping[str, Tensor]) -> Cache:
        raise DraftwireError("this model's state cannot be loaded from tensors", Code.UNIMPLEMENTED)
