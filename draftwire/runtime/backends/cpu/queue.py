"""Runs kernel calls at once, or records them on a tape, so that a whole pass can later be run in one call.

Between two ops Python would have to win the GIL back from the event loop, with caches that the
weights have just flushed. On a small model that is a third of the pass.
"""

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire.runtime.backends.cpu import _kernels


def address(tensor: Tensor | None, *shape: int) -> int:
    """The kernels trust their addresses, so every shape is checked on its way to them."""
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous fp32 of shape {shape}, got {tensor.dtype} of {tuple(tensor.shape)}")
    return tensor.data_ptr()


class Tape:
    """Recorded calls, and the buffers that they write."""

    def __init__(self) -> None:
        self.calls = bytearray()
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._own: set[int] = set()

    def empty(self, *shape: int) -> Tensor:
        """Calls run in the order that they were recorded, so a buffer is free once Python drops its tensor."""
        free = self._free[math.prod(shape)]
        buffer = free.pop() if free else torch.empty(math.prod(shape), dtype=torch.float32).numpy()
        lease = buffer.reshape(shape)
        weakref.finalize(lease, free.append, buffer).atexit = False
        tensor = torch.from_numpy(lease)
        self._own.add(tensor.data_ptr())
        return tensor

    def check(self, tensor: Tensor) -> None:
        """What torch computed is either not one of these buffers, or one that has been written in place."""
        if tensor.data_ptr() not in self._own or tensor._version:
            raise RuntimeError("torch arithmetic cannot be recorded, and a replay would leave it out; use an op")


class Queue:
    def __init__(self, level: str, threads: int) -> None:
        self._handle = _kernels.open_queue(level, threads)
        self._tape: Tape | None = None

    def input(self, activations: Tensor | None, *shape: int) -> int:
        if self._tape and activations is not None:
            self._tape.check(activations)
        return address(activations, *shape)

    def output(self, *shape: int) -> Tensor:
        return self._tape.empty(*shape) if self._tape else torch.empty(*shape, dtype=torch.float32)

    def submit(self, calls: bytes | bytearray) -> None:
        if self._tape:
            self._tape.calls += calls
        else:
            _kernels.run(self._handle, calls)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Tape]:
        self._tape = Tape()
        try:
            yield self._tape
        finally:
            self._tape = None
