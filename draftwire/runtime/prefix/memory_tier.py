"""Keeps checkpoints in memory, within a budget of bytes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from draftwire.provider import Checkpoint
from draftwire.runtime.cache.state import PAGE_TOKENS
from draftwire.runtime.prefix.checkpoint import buffers, min_length, paged_cache
from draftwire.runtime.prefix.radix import Entry, RadixTree

_ENTRY_BYTES = 2048  # of the Python objects around a checkpoint


def _shortened(checkpoint: Checkpoint, max_bytes: int) -> Checkpoint | None:
    """Return a start of a checkpoint, in whole pages, that fits in `max_bytes`, or None if there is none."""
    while checkpoint.nbytes > max_bytes:
        pages = len(checkpoint.tokens) * max_bytes // checkpoint.nbytes // PAGE_TOKENS
        if pages <= 0 or (start := checkpoint.cropped(pages * PAGE_TOKENS)) is None:
            return None
        checkpoint = start
    return checkpoint


class MemoryTier:
    """Counts each page once, whoever shares it. Eviction cuts the end off the least recently used checkpoint."""

    def __init__(self, max_bytes: int, on_evict: Callable[[], None] = lambda: None) -> None:
        self.max_bytes, self._on_evict = max_bytes, on_evict
        self.nbytes = 0
        self._tree: RadixTree[Checkpoint] = RadixTree(self._release)
        self._references: Counter[int] = Counter()  # by the id of a buffer
        self._sizes: dict[int, int] = {}

    def longest(self, key: str, tokens: Sequence[int]) -> int:
        """Return how many of `tokens` it can restore."""
        return self._tree.longest(key, tokens)[0]

    def longest_shared(self, key: str, tokens: Sequence[int]) -> int:
        """Return how many of `tokens` a stored prompt starts with, whether or not its state can roll back that far."""
        return max((span.end for span in self._tree.spans(key, tokens)), default=0)

    def get(self, key: str, tokens: Sequence[int]) -> Checkpoint | None:
        """Return the checkpoint of the longest prefix of `tokens` that is stored under this key."""
        length, entry = self._tree.longest(key, tokens)
        if entry is None:
            return None
        self._tree.touch(entry)
        return entry.value if length == len(entry.value.tokens) else entry.value.cropped(length)

    def put(self, key: str, checkpoint: Checkpoint) -> None:
        """Store a checkpoint. One that is over the whole budget keeps its start, and evicts at most half the others."""
        length, entry = self._tree.longest(key, checkpoint.tokens)
        if entry and length == len(checkpoint.tokens) and entry.min_length <= min_length(checkpoint):
            self._tree.touch(entry)
            return
        if entry and (stored := paged_cache(entry.value)) and (cache := paged_cache(checkpoint)):
            cache.share_pages(stored, length)  # rows that ran side by side have each computed their common prefix
        kept: Checkpoint | None = checkpoint
        if checkpoint.nbytes + _ENTRY_BYTES > self.max_bytes:
            others = self.nbytes - self._held_bytes(buffers(checkpoint))
            kept = _shortened(checkpoint, max(self.max_bytes - others, self.max_bytes // 2) - _ENTRY_BYTES)
        if kept:
            self._hold(kept)
            self._tree.add(key, kept.tokens, min_length(kept), kept)
            self.shrink(self.max_bytes)

    def shrink(self, max_bytes: int, in_use: Mapping[int, int] | None = None) -> None:
        """Evict until it holds at most `max_bytes`, beside the buffers that running rows hold too."""
        in_use = in_use or {}
        while (excess := self.nbytes - self._held_bytes(in_use) - max_bytes) > 0:
            if (entry := self._tree.least_recent()) is None:
                return
            self._evict(entry, excess)

    def _evict(self, entry: Entry[Checkpoint], excess: int) -> None:
        self._on_evict()
        whole = entry.value
        start = _shortened(whole, whole.nbytes - excess)
        self._tree.truncate(entry, len(start.tokens) if start else 0)
        if start and entry.nodes:
            entry.value = start
            self._hold(start)
            self._release(whole)

    def _held_bytes(self, among: Mapping[int, int]) -> int:
        return sum(size for buffer, size in among.items() if buffer in self._sizes)

    def _hold(self, checkpoint: Checkpoint) -> None:
        self.nbytes += _ENTRY_BYTES
        for buffer, size in buffers(checkpoint).items():
            self._references[buffer] += 1
            if buffer not in self._sizes:
                self._sizes[buffer] = size
                self.nbytes += size

    def _release(self, checkpoint: Checkpoint) -> None:
        self.nbytes -= _ENTRY_BYTES
        for buffer in buffers(checkpoint):
            self._references[buffer] -= 1
            if not self._references[buffer]:
                del self._references[buffer]
                self.nbytes -= self._sizes.pop(buffer)
