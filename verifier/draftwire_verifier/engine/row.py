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
        self.group: Hashable = self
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

    @abstractmethod
    def reading(self, positions: int) -> ReadbackRequest: ...

    @abstractmethod
    def fail(self, error: DraftwireError) -> None:
        """Tells the client that what it is waiting for will not come."""
