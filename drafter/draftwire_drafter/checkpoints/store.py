"""A provider's checkpoints, in memory and behind that on disk."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from draftwire.provider import Checkpoint, Provider
from draftwire.runtime.cache.prefix_store import PrefixStore
from draftwire_drafter.checkpoints.folder import CheckpointFolder, LoadCheckpoint


def key_of(salt: str, *target: str) -> str:
    """Hash what rows must have in common to share state. A salt can be a secret, and keys are written to disk."""
    return hashlib.sha256(json.dumps([salt, *target]).encode()).hexdigest()


class Checkpoints:
    """Both tiers of checkpoints. For a provider with no namespace, nothing is kept and every search misses."""

    def __init__(self, provider: Provider, memory_bytes: int, folder: Path | None = None, disk_bytes: int = 0) -> None:
        self._enabled = bool(provider.checkpoint_namespace())
        self.memory, self.memory_bytes = PrefixStore(memory_bytes), memory_bytes
        self.folder = CheckpointFolder(folder, disk_bytes, provider) if folder and self._enabled else None

    def find(self, key: str, tokens: Sequence[int]) -> tuple[Checkpoint | None, Future[LoadCheckpoint] | None]:
        """Return the longest prefix in memory, and a future for a longer one if the disk has it."""
        found = self.memory.get(key, tokens)
        return found, self.folder.read(key, tokens, len(found.tokens) if found else 0) if self.folder else None

    def keep(self, key: str, checkpoint: Checkpoint) -> None:
        if self._enabled and checkpoint.tokens:
            self.memory.put(key, checkpoint)
            if self.folder:
                self.folder.put(key, checkpoint)

    def close(self) -> None:
        if self.folder:
            self.folder.close()
