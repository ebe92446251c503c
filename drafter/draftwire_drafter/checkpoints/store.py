"""A provider's checkpoints: in memory, and behind that on disk."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from draftwire.provider import Checkpoint, Provider
from draftwire.runtime.cache.prefix_store import PrefixStore
from draftwire_drafter.checkpoints.folder import CheckpointFolder


def key_of(salt: str, *target: str) -> str:
    """What rows must have in common to share state. A salt can be a secret, and keys are written to disk."""
    return hashlib.sha256(json.dumps([salt, *target]).encode()).hexdigest()


class Checkpoints:
    """A provider with no namespace has nothing worth keeping, and every search misses."""

    def __init__(self, provider: Provider, memory_bytes: int, folder: Path | None = None, disk_bytes: int = 0) -> None:
        self._kept = bool(provider.checkpoint_namespace())
        self.memory = PrefixStore(memory_bytes)
        self.folder = CheckpointFolder(folder, disk_bytes, provider) if folder and self._kept else None

    def find(self, key: str, tokens: Sequence[int]) -> Checkpoint | None:
        found = self.memory.get(key, tokens)
        stored = self.folder.get(key, tokens, len(found.tokens) if found else 0) if self.folder else None
        return stored or found

    def keep(self, key: str, checkpoint: Checkpoint) -> None:
        if self._kept and checkpoint.tokens:
            self.memory.put(key, checkpoint)
            if self.folder:
                self.folder.put(key, checkpoint)

    def close(self) -> None:
        if self.folder:
            self.folder.close()
