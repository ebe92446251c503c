"""What the services need of a model. It has one operation: extend rows by some tokens each."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from draftwire.errors import Code, DraftwireError
from draftwire.runtime.state_log import StateLog

if TYPE_CHECKING:
    from draftwire.runtime.lora import Adapter
    from draftwire.runtime.ops import Ops


class Cache(ABC):
    """One row's state after `length` tokens. Rolling back is shortening."""

    croppable = True
    """Whether going back any distance is free. Recurrent state can only be computed again."""

    def __init__(self) -> None:
        self.length = 0
        self.states = StateLog()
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


class Extension(NamedTuple):
    """One row's share of a pass. Prefill, decode and verify differ only in these numbers."""

    cache: Cache
    tokens: Sequence[int]
    logits: int  # for how many of the last tokens
    adapter: "Adapter | None" = None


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


class Model(CacheSource):
    ops: "Ops"
    vocab_size: int
    backend: str
    exact: bool
    stored_as: str
    """How the weights are held, since that shapes the state."""
    observable = True
    """Whether its layers can be tapped."""
    speculation_problem: str | None = None
    """Why drafts must not be used with it, if so."""

    def reserve(self, nbytes: int) -> None:
        """Sets memory aside for this much state, on a device where that must be done in one piece."""

    @abstractmethod
    def extend(self, rows: Sequence[Extension]) -> Tensor:
        """Appends the tokens to their caches and returns the wanted logits, row after row: [positions, vocabulary]."""
