"""What the services need of a model. It has one operation: extend rows by some tokens each."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from draftwire.runtime.cache.state import Cache, CacheSource

if TYPE_CHECKING:
    from draftwire.runtime.backends.ops import Ops
    from draftwire.runtime.models.lora import LoraAdapter


class Extension(NamedTuple):
    """One row's share of a pass. Prefill, decode and verify differ only in these numbers."""

    cache: Cache
    tokens: Sequence[int]
    logits: int  # for how many of the last tokens
    adapter: "LoraAdapter | None" = None
    settled: int | None = None
    """The row will not be rolled back to fewer tokens. Unless it says, only the wanted positions may be."""


class Model(CacheSource):
    ops: "Ops"
    vocab_size: int
    backend: str
    exact: bool
    keeps_tokens_on_device = False
    """Whether it reads the cells of `Ops.pick` as tokens, without a wait."""
    observable = True
    """Whether its layers can be tapped."""
    speculation_problem: str | None = None
    """Why drafts must not be used with it, if so."""

    @abstractmethod
    def extend(self, rows: Sequence[Extension]) -> Tensor:
        """Appends the tokens to their caches and returns the wanted logits, row after row: [positions, vocabulary]."""
