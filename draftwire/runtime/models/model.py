"""The interface of a model. It has one operation, `extend`, which runs some more tokens of each row."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from draftwire.runtime.cache.state import Cache, CacheSource

if TYPE_CHECKING:
    from draftwire.runtime.backends.ops import Ops
    from draftwire.runtime.models.lora import LoraAdapter


class RowInput(NamedTuple):
    """One row's input to a forward pass. Prefill, decode and verify differ only in these numbers."""

    cache: Cache
    tokens: Sequence[int]
    num_logits: int  # logits are returned for this many of the last tokens
    adapter: "LoraAdapter | None" = None
    min_rollback_length: int | None = None
    """The row will not be rolled back below this length. By default only the positions with logits may be."""


class Model(CacheSource):
    ops: "Ops"
    vocab_size: int
    backend: str
    exact: bool
    keeps_tokens_on_device = False
    """Whether it takes the feed cells of `Ops.start_sampling` as tokens, without waiting for them."""
    supports_taps = True
    """Whether its layers' hidden states can be read, as EAGLE-3 and MTP heads need."""
    speculation_problem: str | None = None
    """Why drafts must not be used with it, if so."""

    @abstractmethod
    def extend(self, rows: Sequence[RowInput]) -> Tensor:
        """Append the tokens to their caches, and return the wanted logits, row after row: [positions, vocabulary]."""
