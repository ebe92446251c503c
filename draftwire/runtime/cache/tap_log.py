"""The hidden states that a model has recorded for one row."""

import copy
import sys
from collections.abc import Sequence

import torch
from torch import Tensor


class TapLog:
    """The tapped layers' hidden states at the positions from `start` to `end`. Over its budget, it drops the oldest.

    Layer i is what enters decoder layer i, and the layer after the last is the output of the final norm.
    """

    def __init__(
        self, layers: Sequence[int] = (), max_bytes: int = sys.maxsize, dtype: torch.dtype = torch.float32
    ) -> None:
        self.layers, self._max_bytes, self._dtype = tuple(layers), max_bytes, dtype
        self.start = self.end = 0
        self._chunks: list[Tensor] = []  # never written, so that forks can share them
        self.position_bytes = 0

    @property
    def nbytes(self) -> int:
        return (self.end - self.start) * self.position_bytes

    def buffers(self) -> dict[int, int]:
        return {id(chunk): chunk.nbytes for chunk in self._chunks}

    def append(self, states: Tensor) -> None:
        """Append [positions, layers, hidden]. The newest chunk is kept whatever its size, or it could never be read."""
        self._chunks.append(states.to(self._dtype, copy=True))
        self.position_bytes = self._chunks[-1][0].nbytes
        self.end += len(states)
        while self.nbytes > self._max_bytes and len(self._chunks) > 1:
            self.start += len(self._chunks.pop(0))

    def truncate(self, length: int) -> None:
        while self.end > length and self._chunks:
            chunk = self._chunks.pop()
            self.end -= len(chunk)
            if self.end < length:
                self._chunks.append(chunk[: length - self.end])
                self.end = length
        self.start, self.end = min(self.start, length), min(self.end, length)

    def fork(self) -> "TapLog":
        other = copy.copy(self)
        other._chunks = list(self._chunks)
        return other

    def read(self, start: int, end: int) -> Tensor:
        if not self.start <= start < end <= self.end:
            raise IndexError(f"the log holds positions {self.start} to {self.end}, not {start} to {end}")
        first, count = self.end, 0
        while first > start:
            count += 1
            first -= len(self._chunks[-count])
        return torch.cat(self._chunks[-count:])[start - first : end - first]
