"""A row's state, whatever kind of model keeps it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from draftwire.errors import Code, DraftwireError
from draftwire.runtime.cache.tap_log import TapLog


class Cache(ABC):
    """One row's state after `length` tokens. Rolling back is shortening."""

    croppable = True
    """Whether going back any distance is free. Recurrent state can only be computed again."""

    def __init__(self) -> None:
        self.length = 0
        self.states = TapLog()
        """To tap layers, put a log that names them here while the cache is empty."""

    @property
    def nbytes(self) -> int:
        return self.states.nbytes

    def truncate(self, length: int) -> None:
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
    """What a row's state costs."""

    token_bytes: int
    row_bytes: int
    dtype: torch.dtype


class CacheSource(ABC):
    footprint: Footprint
    max_context: int

    @abstractmethod
    def new_cache(self) -> Cache: ...

    def load_cache(self, tensors: Mapping[str, Tensor]) -> Cache:
        raise DraftwireError("this model's state cannot be loaded from tensors", Code.UNIMPLEMENTED)
