"""The checkpoint of a model's cache, and what the prefix cache needs to know of any checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from draftwire.provider import Checkpoint
from draftwire.runtime.cache.native import NativeCache
from draftwire.runtime.cache.state import Cache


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

    @property
    def min_length(self) -> int:
        """The fewest tokens that it can be cropped to."""
        return max(1, self.cache.min_rollback_length)

    def cropped(self, length: int) -> "CacheCheckpoint | None":
        return self.capture(self.tokens[:length], self.cache) if length >= self.min_length else None

    def tensors(self) -> Mapping[str, Tensor] | None:
        return self.cache.tensors()

    def restore(self) -> Cache:
        return self.cache.fork(len(self.tokens))


def min_length(checkpoint: Checkpoint) -> int:
    """Return the fewest tokens that a checkpoint can be cropped to."""
    if isinstance(checkpoint, CacheCheckpoint):
        return checkpoint.min_length
    length = len(checkpoint.tokens)
    return length if checkpoint.cropped(length - 1) is None else 1


def buffers(checkpoint: Checkpoint) -> dict[int, int]:
    """Return the bytes of each object that a checkpoint keeps alive, by its id. Checkpoints may share objects."""
    shared = checkpoint.cache.buffers() if isinstance(checkpoint, CacheCheckpoint) else {}
    return shared | {id(checkpoint): checkpoint.nbytes - sum(shared.values())}


def paged_cache(checkpoint: Checkpoint | None) -> NativeCache | None:
    """Return a checkpoint's cache if each of its positions depends only on the tokens up to there."""
    if type(checkpoint) is CacheCheckpoint and isinstance(checkpoint.cache, NativeCache):
        return checkpoint.cache
    return None
