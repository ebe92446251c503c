"""A provider's checkpoints: in memory, and behind that on disk."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from draftwire.provider import Checkpoint, Provider
from draftwire.runtime.cache.prefix_store import PrefixStore
from draftwire_drafter.checkpoints.folder import CheckpointFolder, Load


def key_of(salt: str, *target: str) -> str:
    """What rows must have in common to share state. A salt can be a secret, and keys are written to disk."""
    return hashlib.sha256(json.dumps([salt, *target]).encode()).hexdigest()


class Checkpoints:
    """A provider with no namespace has nothing worth keeping, and every search misses."""

    def __init__(self, provider: Provider, memory_bytes: int, folder: Path | None = None, disk_bytes: int = 0) -> None:
        self._kept = bool(provider.checkpoint_namespace())
        self.memory, self.memory_bytes = PrefixStore(memory_bytes), memory_bytes
        self.folder = CheckpointFolder(folder, disk_bytes, provider) if folder and self._kept else None

    def find(self, key: str, tokens: Sequence[int]) -> tuple[Checkpoint | None, Future[Load] | None]:
        """The longest prefix in memory, and the reading of a longer one from disk."""
        found = self.memory.get(key, tokens)
        return found, self.folder.read(key, tokens, len(found.tokens) if found else 0) if self.folder else None

    def keep(self, key: str, checkpoint: Checkpoint) -> None:
        if self._kept and checkpoint.tokens:
            self.memory.put(key, checkpoint)
            if self.folder:
                self.folder.put(key, checkpoint)

    def close(self) -> None:
        if self.folder:
            self.folder.close()
