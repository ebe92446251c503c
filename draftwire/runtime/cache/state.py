"""A row's state, whatever kind of model keeps it."""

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
    """One row's state after `length` tokens. Rolling back is shortening."""

    croppable = True
    """Whether going back any distance is free."""

    def __init__(self) -> None:
        self.length = 0
        self.states = TapLog()
        """To tap layers, put a log that names them here while the cache is empty."""

    @property
    def nbytes(self) -> int:
        return self.states.nbytes

    def reach(self, length: int) -> int:
        """The greatest length, up to this one, that it can go back to with nothing to compute again."""
        return min(self.length, length) if self.croppable or length >= self.length else 0

    def truncate(self, length: int) -> None:
        """It may end up shorter still, if the state for this length is gone."""
        self.length = min(self.length, length)
        self.states.truncate(self.length)

    def fork(self, length: int) -> Self:
        """A cache of at most `length` tokens that costs no copy until one of the two grows."""
        twin = copy.copy(self)
        twin.states = self.states.fork()
        self._share(twin, min(self.length, length))
        twin.truncate(length)
        return twin

    @abstractmethod
    def _share(self, twin: Self, length: int) -> None:
        """Makes a shallow copy safe to change apart from this cache."""

    def tensors(self) -> Mapping[str, Tensor] | None:
        """The state on the host, for `CacheSource.load_cache`, if it can be saved."""
        return None


@dataclass(frozen=True)
class Footprint:
    """What a row's state costs. `row_bytes` and `token_bytes` give a linear bound, and `nbytes` a closer one."""

    token_bytes: int
    row_bytes: int
    dtype: torch.dtype
    windows: tuple[tuple[int, int], ...] = ()  # parts of `token_bytes`, each with the most tokens that it is paid for

    @property
    def page_bytes(self) -> int:
        return self.token_bytes * PAGE_TOKENS

    def nbytes(self, tokens: int) -> int:
        """The most that a row of this length holds between passes."""
        slots = pages_for(tokens) * PAGE_TOKENS
        freed = sum(each * max(0, slots - most) for each, most in self.windows)
        return tokens and self.row_bytes + self.token_bytes * slots - freed

    def longest(self, nbytes: int) -> int:
        """The longest row that fits."""
        return bisect.bisect_right(range(1, sys.maxsize), nbytes, key=self.nbytes)


class CacheSource(ABC):
    footprint: Footprint
    max_context: int

    @abstractmethod
    def new_cache(self) -> Cache: ...

    def reserve(self, nbytes: int) -> None:
        """Sets memory aside for this much state, on a device where it could otherwise run out later."""

    def load_cache(self, tensors: Mapping[str, Tensor]) -> Cache:
        raise DraftwireError("this model's state cannot be loaded from tensors", Code.UNIMPLEMENTED)
