"""What the scheduler knows of a request."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

from draftwire.errors import DraftwireError
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.lora import LoraAdapter
from draftwire_verifier.engine.readback import ReadbackRequest


class Row(ABC):
    """The cache chases the tokens. There are no phases: prefill and recomputation are a cache that is far behind."""

    def __init__(self, tokens: list[int], cache: Cache, salt: str, adapter: LoraAdapter | None) -> None:
        self.tokens, self.cache, self.adapter = tokens, cache, adapter
        self.tenant = (salt, adapter)
        self.wanted = 0
        """For how many of the last tokens it needs logits. 0 is idle."""
        self.restored: int | None = None
        """How many tokens the prefix store supplied when it first ran."""
        self.group: Hashable = object()
        """Rows of one group belong to one client, and share that client's part of the batch."""
        self.unscored: int | None = None
        """The first position of the prompt whose logits it still needs, if any."""
        self.done = False

    @property
    def prefix_key(self) -> Hashable:
        """A prefix serves a tapped row only if it has the same layers' states."""
        return self.tenant, self.cache.states.layers

    @property
    def unread(self) -> int:
        """The tokens that must be prefilled before the wanted ones can run."""
        return len(self.tokens) - self.wanted - self.cache.length

    @property
    def backlog(self) -> int:
        """The tokens that it has to run beyond the one of a plain step."""
        return len(self.tokens) - 1 - self.cache.length

    @property
    def first_logits(self) -> int:
        """The first position whose logits it needs. Only those before it can come from a checkpoint."""
        return len(self.tokens) - self.wanted if self.unscored is None else min(self.unscored, len(self.tokens) - 1)

    @property
    def settled(self) -> int:
        """The tokens that it will never be rolled back over."""
        return len(self.tokens) - 1

    @abstractmethod
    def reading(self, positions: int) -> ReadbackRequest:
        """How to read back the next so many of the wanted positions."""

    @abstractmethod
    def fail(self, error: DraftwireError) -> None:
        """Tells the client that what it is waiting for will not come."""
