"""The part of a request that the scheduler sees."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

from draftwire.errors import DraftwireError
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.lora import LoraAdapter
from draftwire_verifier.engine.readback import ReadbackRequest


class Row(ABC):
    """A sequence and its cache. There are no phases: prefill and recomputation are a cache that is far behind."""

    def __init__(self, tokens: list[int], cache: Cache, salt: str, adapter: LoraAdapter | None) -> None:
        self.tokens, self.cache, self.adapter = tokens, cache, adapter
        self.tenant = (salt, adapter)
        self.num_logits = 0
        """It needs logits for this many of its last tokens. With 0 it is idle."""
        self.num_cached_tokens: int | None = None
        """How many tokens the prefix store supplied when it first ran."""
        self.client: Hashable = object()
        """The rows of one client share that client's part of the batch."""
        self.next_scored_position: int | None = None
        """The first prompt position whose logits it still needs for prompt logprobs, if any."""
        self.done = False

    @property
    def prefix_key(self) -> Hashable:
        """The key of its prefixes in the prefix store. A tapped row needs the hidden states of the same layers."""
        return self.tenant, self.cache.states.layers

    @property
    def num_prefill_tokens_left(self) -> int:
        """The tokens that must be prefilled before those that need logits can run."""
        return len(self.tokens) - self.num_logits - self.cache.length

    @property
    def num_uncomputed_tokens(self) -> int:
        """The tokens that it has to run, beyond the one of a plain decode step."""
        return len(self.tokens) - 1 - self.cache.length

    @property
    def first_logit_position(self) -> int:
        """The first position whose logits it needs. Only those before it can come from the prefix store."""
        if self.next_scored_position is None:
            return len(self.tokens) - self.num_logits
        return min(self.next_scored_position, len(self.tokens) - 1)

    @property
    def min_rollback_length(self) -> int:
        """It will never be rolled back below this length."""
        return len(self.tokens) - 1

    @abstractmethod
    def readback_request(self, positions: int) -> ReadbackRequest:
        """Return how to read back the logits of its next `positions` positions."""

    @abstractmethod
    def fail(self, error: DraftwireError) -> None:
        """Send the client an error in place of what it is waiting for."""
