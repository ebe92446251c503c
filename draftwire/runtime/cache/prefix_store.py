"""Checkpoints by longest token prefix, bounded in bytes. Both services keep theirs here."""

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
    """A model's state. The cache may trail the tokens."""

    cache: Cache

    @classmethod
    def capture(cls, tokens: Sequence[int], cache: Cache) -> "CacheCheckpoint":
        return cls(tuple(tokens), cache.fork(len(tokens)))

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.cache.nbytes

    def cropped(self, length: int) -> "CacheCheckpoint | None":
        return self.capture(self.tokens[:length], self.cache) if self.reach(length) == length else None

    def reach(self, length: int) -> int:
        """The longest prefix, of at most this length, that it can be cropped to."""
        reached = self.cache.reach(length)
        return length if reached == min(length, self.cache.length) else reached

    def tensors(self) -> Mapping[str, Tensor] | None:
        return self.cache.tensors()

    def restore(self) -> Cache:
        return self.cache.fork(len(self.tokens))


@dataclass(eq=False)
class Entry(Generic[T]):
    key: Hashable
    tokens: NDArray[np.int64]
    nbytes: int
    croppable: bool
    value: T
    reach: Callable[[int], int] | None = None  # for one that can be cropped to only some lengths

    def stands_for(self, shared: int) -> int:
        if self.croppable or shared == len(self.tokens):
            return shared
        return self.reach(shared) if self.reach else 0


class PrefixIndex(Generic[T]):
    """Values by key and token prefix. When it is over its budget, the least recently used go."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._entries: dict[Entry[T], None] = {}  # least recently used first

    def common(self, key: Hashable, tokens: Sequence[int]) -> Iterator[tuple[int, Entry[T]]]:
        """Each entry of the key, with how many of `tokens` it starts with."""
        asked = np.array(tokens, dtype=np.int64)
        for entry in self._entries:
            if entry.key == key:
                size = min(len(asked), len(entry.tokens))
                differences = np.flatnonzero(asked[:size] != entry.tokens[:size])
                yield int(differences[0]) if len(differences) else size, entry

    def _matches(self, key: Hashable, tokens: Sequence[int]) -> list[tuple[int, Entry[T]]]:
        return [(entry.stands_for(shared), entry) for shared, entry in self.common(key, tokens)]

    def find(self, key: Hashable, tokens: Sequence[int]) -> tuple[int, Entry[T] | None]:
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
        reach: Callable[[int], int] | None = None,
    ) -> list[T]:
        """Returns the values that are no longer held, which may include the new one."""
        new = Entry(key, np.array(tokens, dtype=np.int64), nbytes, croppable, value, reach)
        matches = self._matches(key, tokens)
        if nbytes > self.max_bytes or any(length == len(tokens) for length, _ in matches):
            return [value]
        gone = [self.remove(entry) for length, entry in matches if croppable and length == len(entry.tokens)]
        self._entries[new] = None
        self.nbytes += nbytes
        while self.nbytes > self.max_bytes or len(self._entries) > MAX_ENTRIES:
            gone.append(self.remove(next(iter(self._entries))))
        return gone

    def remove(self, entry: Entry[T]) -> T:
        if entry in self._entries:
            del self._entries[entry]
            self.nbytes -= entry.nbytes
        return entry.value


def croppable(checkpoint: Checkpoint) -> bool:
    """Whether it can stand for every prefix of its tokens."""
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
        """Of one that is over the whole budget it keeps the start, or a long chat would be read anew at each turn."""
        while checkpoint.tokens and checkpoint.nbytes > (most := self._index.max_bytes):
            pages = len(checkpoint.tokens) * most // checkpoint.nbytes // PAGE_TOKENS
            if not pages or (start := checkpoint.cropped(pages * PAGE_TOKENS)) is None:
                return
            checkpoint = start
        if checkpoint.tokens:
            reach = checkpoint.reach if isinstance(checkpoint, CacheCheckpoint) else None
            self._index.add(key, checkpoint.tokens, checkpoint.nbytes, croppable(checkpoint), checkpoint, reach)

    def seen(self, key: Hashable, tokens: Sequence[int]) -> int:
        """How many of `tokens` a stored row starts with, whether or not its state can go back that far."""
        return max((shared for shared, _ in self._index.common(key, tokens)), default=0)

    def get(self, key: Hashable, tokens: Sequence[int]) -> Checkpoint | None:
        """The state for the longest prefix of `tokens` that is held under this key."""
        length, entry = self._index.find(key, tokens)
        if entry is None:
            return None
        return entry.value if length == len(entry.tokens) else entry.value.cropped(length)
