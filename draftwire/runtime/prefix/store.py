"""Both tiers of the prefix cache, and their metrics."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence

from draftwire.provider import Checkpoint
from draftwire.runtime.prefix.disk_read import DiskRead, StateSource
from draftwire.runtime.prefix.disk_tier import DiskTier
from draftwire.runtime.prefix.memory_tier import MemoryTier
from draftwire.runtime.prefix.settings import CacheSettings
from draftwire.serving.metrics import Metrics

_TIERS = ("memory", "disk")


def key_of(salt: str, *target: str) -> str:
    """Hash what rows must have in common to share state. A salt can be a secret, and keys are written to disk."""
    return hashlib.sha256(json.dumps([salt, *target]).encode()).hexdigest()


class PrefixStore:
    """Checkpoints by key and token prefix. Only the compute thread uses it."""

    def __init__(self, settings: CacheSettings, source: StateSource | None, metrics: Metrics) -> None:
        """Create a store. With no `source`, nothing is kept on disk."""
        self._settings = settings
        self._reused = metrics.counters("prefix_reused_tokens", "Tokens restored, by tier.", "tier", _TIERS)
        evictions = metrics.counters("prefix_evictions", "Checkpoints shortened or removed.", "tier", _TIERS)
        self.memory = MemoryTier(settings.prefix_bytes, evictions["memory"].inc)
        self.disk = None
        if settings.folder and source:
            self.disk = DiskTier(settings.folder, settings.disk_bytes, source, evictions["disk"].inc)
        self._last_sizes = (0, 0)
        metrics.watch("kv_budget_bytes", "The most state that open rows may hold.", lambda: settings.kv_bytes)
        metrics.watch("prefix_budget_bytes", "The most that checkpoints may hold.", lambda: settings.prefix_bytes)
        metrics.watch("prefix_store_bytes", "Checkpoints in memory.", lambda: self.memory.nbytes)
        metrics.watch("prefix_disk_bytes", "Checkpoints on disk.", lambda: self.disk.folder.nbytes if self.disk else 0)

    def longest(self, key: str, tokens: Sequence[int]) -> int:
        """Return how many of `tokens` either tier can restore."""
        return max(self.memory.longest(key, tokens), self.disk.longest(key, tokens) if self.disk else 0)

    def find(self, key: str, tokens: Sequence[int], margin: int = 0) -> tuple[Checkpoint | None, DiskRead | None]:
        """Return the longest prefix in memory, and a read that can be started if the disk has a longer one.

        The read leaves out the last `margin` tokens that the disk has.
        """
        found = self.memory.get(key, tokens)
        if not self.disk:
            return found, None
        return found, self.disk.read(key, tokens[: max(0, self.disk.longest(key, tokens) - margin)], found)

    def count_reuse(self, in_memory: int, restored: int) -> None:
        """Count a row's restored tokens. Those beyond what was found in memory came from disk."""
        self._reused["memory"].inc(min(in_memory, restored))
        self._reused["disk"].inc(max(0, restored - in_memory))

    def put(self, key: str, checkpoint: Checkpoint) -> None:
        if checkpoint.tokens:
            self.memory.put(key, checkpoint)
            if self.disk:
                self.disk.put(key, checkpoint)

    def make_room(self, row_bytes: int, row_buffers: Callable[[], Mapping[int, int]] = dict) -> None:
        """Evict what the budget needs for rows that may hold `row_bytes`, and what other programs need."""
        memory, settings = self.memory, self._settings
        if (row_bytes, memory.nbytes) == self._last_sizes:
            return
        if row_bytes + memory.nbytes > settings.total_bytes:
            memory.shrink(settings.total_bytes - row_bytes, row_buffers())
        if settings.spare_bytes:
            memory.shrink(memory.nbytes + settings.spare_bytes())
        self._last_sizes = (row_bytes, memory.nbytes)

    def close(self) -> None:
        if self.disk:
            self.disk.close()
