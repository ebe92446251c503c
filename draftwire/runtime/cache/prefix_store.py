"""Stores checkpoints by token prefix, within a budget of bytes. Both services use it."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwire.provider import Checkpoint
from draftwire.runtime.cache.state import PAGE_TOKENS, Cache

T = TypeVar("T")

MAX_ENTRIES = 1024  # keeps a search, which visits every entry of a key, around a millisecond


@dataclass(frozen=True, eq=False)
class CacheCheckpoint(Checkpoint):
    """A checkpoint of a model's cache. The cache may hold fewer tokens than `tokens`."""

    cache: Cache

    @classmethod
    def capture(cls, tokens: Sequence[int], cache: Cache) -> "CacheCheckpoint":
        return cls(tuple(tokens), cache.fork(len(tokens)))

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.cache.nbytes

    def cropped(self, length: int) -> "CacheCheckpoint | None":
        return self.capture(self.tokens[:length], self.cache) if self.rollback_length(length) == length else None

    def rollback_length(self, length: int) -> int:
        """Return the longest prefix, of at most this length, that it can be cropped to."""
        reached = self.cache.rollback_length(length)
        return length if reached == min(length, self.cache.length) else reached

    def tensors(self) -> Mapping[str, Tensor] | None:
        return self.cache.tensors()

    def restore(self) -> Cache:
        return self.cache.fork(len(self.tokens))


@dataclass(eq=False)
class PrefixEntry(Generic[T]):
    key: Hashable
    tokens: NDArray[np.int64]
    nbytes: int
    croppable: bool
    value: T
    rollback_length: Callable[[int], int] | None = None  # for one that can be cropped to only some lengths

    def usable_length(self, shared: int) -> int:
        if self.croppable or shared == len(self.tokens):
            return shared
        return self.rollback_length(shared) if self.rollback_length else 0


class PrefixIndex(Generic[T]):
    """Values by key and token prefix. Over its budget, it evicts the least recently used."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._entries: dict[PrefixEntry[T], None] = {}  # least recently used first

    def shared_lengths(self, key: Hashable, tokens: Sequence[int]) -> Iterator[tuple[int, PrefixEntry[T]]]:
        """Yield each entry of the key, with how many of `tokens` it starts with."""
        query = np.array(tokens, dtype=np.int64)
        for entry in self._entries:
            if entry.key == key:
                size = min(len(query), len(entry.tokens))
                differences = np.flatnonzero(query[:size] != entry.tokens[:size])
                yield int(differences[0]) if len(differences) else size, entry

    def _matches(self, key: Hashable, tokens: Sequence[int]) -> list[tuple[int, PrefixEntry[T]]]:
        return [(entry.usable_length(shared), entry) for shared, entry in self.shared_lengths(key, tokens)]

    def find(self, key: Hashable, tokens: Sequence[int]) -> tuple[int, PrefixEntry[T] | None]:
        matches = self._matches(key, tokens)
        length, entry = max(matches, key=lambda match: match[0], default=(0, None))
        if not length or entry is None:
            return 0, None
        self._entries[entry] = self._entries.pop(entry)
        return length, entry

    def add(
        self,
        key: Hashable,
        tokens: Sequence[int],
        nbytes: int,
        croppable: bool,
        value: T,
        rollback_length: Callable[[int], int] | None = None,
    ) -> list[T]:
        """Add a value, and return those that were evicted, which may include the new one."""
        new = PrefixEntry(key, np.array(tokens, dtype=np.int64), nbytes, croppable, value, rollback_length)
        matches = self._matches(key, tokens)
        if nbytes > self.max_bytes or any(length == len(tokens) for length, _ in matches):
            return [value]
        evicted = [self.remove(entry) for length, entry in matches if croppable and length == len(entry.tokens)]
        self._entries[new] = None
        self.nbytes += nbytes
        while self.nbytes > self.max_bytes or len(self._entries) > MAX_ENTRIES:
            evicted.append(self.remove(next(iter(self._entries))))
        return evicted

    def remove(self, entry: PrefixEntry[T]) -> T:
        if entry in self._entries:
            del self._entries[entry]
            self.nbytes -= entry.nbytes
        return entry.value


def croppable(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint can be cropped to every prefix of its tokens."""
    if isinstance(checkpoint, CacheCheckpoint):
        return checkpoint.cache.croppable
    return checkpoint.cropped(len(checkpoint.tokens) - 1) is not None


class PrefixStore:
    """Checkpoints in memory. A page that two of them share is counted for both, so the bound is safe."""

    def __init__(self, max_bytes: int) -> None:
        self._index: PrefixIndex[Checkpoint] = PrefixIndex(max_bytes)

    @property
    def nbytes(self) -> int:
        return self._index.nbytes

    def put(self, key: Hashable, checkpoint: Checkpoint) -> None:
        """Store a checkpoint. Of one that is over the whole budget, keep the start, which a next turn can still use."""
        while checkpoint.tokens and checkpoint.nbytes > (max_bytes := self._index.max_bytes):
            pages = len(checkpoint.tokens) * max_bytes // checkpoint.nbytes // PAGE_TOKENS
            if not pages or (start := checkpoint.cropped(pages * PAGE_TOKENS)) is None:
                return
            checkpoint = start
        if checkpoint.tokens:
            rollback_length = checkpoint.rollback_length if isinstance(checkpoint, CacheCheckpoint) else None
            self._index.add(
                key, checkpoint.tokens, checkpoint.nbytes, croppable(checkpoint), checkpoint, rollback_length
            )

    def longest_shared(self, key: Hashable, tokens: Sequence[int]) -> int:
        """Return how many of `tokens` a stored row starts with, whether or not its state can roll back that far."""
        return max((shared for shared, _ in self._index.shared_lengths(key, tokens)), default=0)

    def get(self, key: Hashable, tokens: Sequence[int]) -> Checkpoint | None:
        """Return the checkpoint of the longest prefix of `tokens` that is stored under this key."""
        length, entry = self._index.find(key, tokens)
        if entry is None:
            return None
        return entry.value if length == len(entry.tokens) else entry.value.cropped(length)
