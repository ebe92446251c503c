"""The part of a request that the scheduler sees."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from draftwire.errors import DraftwireError
from draftwire.fairness import scoped_salt
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.prefix.disk_read import DiskRead
from draftwire.runtime.prefix.store import key_of
from draftwire_verifier.engine.readback import ReadbackRequest


class Row(ABC):
    """A sequence and its cache. There are no phases: prefill and recomputation are a cache that is far behind."""

    def __init__(self, tokens: list[int], cache: Cache, caller: str, salt: str, adapter: LoraAdapter | None) -> None:
        self.tokens, self.cache, self.adapter = tokens, cache, adapter
        self.caller = caller
        """The name of its key. Callers share the batch equally, and share no prefixes."""
        self.tenant = (scoped_salt(caller, salt), adapter)
        self.num_logits = 0
        """It needs logits for this many of its last tokens. With 0 it is idle."""
        self.num_cached_tokens: int | None = None
        """How many tokens the prefix store supplied when it first ran."""
        self.client: Hashable = object()
        """Its request or stream. Each gets an equal part of its caller's share."""
        self.next_scored_position: int | None = None
        """The first prompt position whose logits it still needs for prompt logprobs, if any."""
        self.done = False
        self.turn_ends: Sequence[int] = ()
        """Where its chat's turns end. State that cannot roll back is saved there."""
        self.snapshot_positions: list[int] = []
        """Where its prefill has yet to pause, so that its state can be saved."""
        self.disk_read: DiskRead | None = None
        self.leader: Row | None = None
        """The choice of the same request that prefills the prompt for it, until it has forked that row's state."""
        self.has_followers = False

    @property
    def prefix_key(self) -> str:
        """The key of its prefixes in the prefix store. A tapped row needs the hidden states of the same layers."""
        salt, adapter = self.tenant
        return key_of(salt, adapter.digest if adapter else "", str(self.cache.states.layers))

    @property
    def reusable_tokens(self) -> list[int]:
        """The tokens whose state may come from the prefix store."""
        return self.tokens[: self.first_logit_position]

    @property
    def pauses_for_followers(self) -> bool:
        """Whether it prefills for the request's other choices. It pauses before the last token, where they fork it."""
        return self.has_followers and self.num_prefill_tokens_left > 0

    @property
    def num_prefill_tokens_left(self) -> int:
        """The tokens that must be prefilled before those that need logits can run."""
        return len(self.tokens) - self.num_logits - self.cache.length

    @property
    def num_uncomputed_tokens(self) -> int:
        """The tokens that it has to run, beyond the one of a plain decode step."""
        return len(self.tokens) - 1 - self.cache.length

    @property
    def max_chunk_tokens(self) -> int:
        """The most tokens that it may prefill in the next pass."""
        return self.snapshot_positions[0] - self.cache.length if self.snapshot_positions else self.num_uncomputed_tokens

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
