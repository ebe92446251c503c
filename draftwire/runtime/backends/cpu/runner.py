"""Runs kernel calls at once, or records them so that a whole pass can be replayed in one C call.

Between two ops Python would have to take the GIL back from the event loop, with CPU caches that the weights have just
flushed. On a small model that is a third of the pass.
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
    """Return a tensor's address, or 0 for None. It checks the shape, because the kernels do not."""
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous fp32 of shape {shape}, got {tensor.dtype} of {tuple(tensor.shape)}")
    return tensor.data_ptr()


class CallRecorder:
    """Recorded calls, and the buffers that they write."""

    def __init__(self) -> None:
        self.calls = bytearray()
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._own: set[int] = set()

    def empty(self, *shape: int) -> Tensor:
        """Return an output buffer. Calls replay in order, so it can be reused once Python drops its tensor."""
        free = self._free[math.prod(shape)]
        buffer = free.pop() if free else torch.empty(math.prod(shape), dtype=torch.float32).numpy()
        view = buffer.reshape(shape)
        weakref.finalize(view, free.append, buffer).atexit = False
        tensor = torch.from_numpy(view)
        self._own.add(tensor.data_ptr())
        return tensor

    def check(self, tensor: Tensor) -> None:
        """Raise if torch computed or changed this tensor, which a replay would leave out."""
        if tensor.data_ptr() not in self._own or tensor._version:
            raise RuntimeError("torch arithmetic cannot be recorded, and a replay would leave it out; use an op")


class KernelRunner:
    def __init__(self, level: str, threads: int) -> None:
        self._handle = _kernels.open_runner(level, threads)
        self._recorder: CallRecorder | None = None

    def input(self, activations: Tensor | None, *shape: int) -> int:
        if self._recorder and activations is not None:
            self._recorder.check(activations)
        return address(activations, *shape)

    def output(self, *shape: int) -> Tensor:
        return self._recorder.empty(*shape) if self._recorder else torch.empty(*shape, dtype=torch.float32)

    def submit(self, calls: bytes | bytearray) -> None:
        if self._recorder:
            self._recorder.calls += calls
        else:
            _kernels.run(self._handle, calls)

    @contextlib.contextmanager
    def recording(self) -> Iterator[CallRecorder]:
        self._recorder = CallRecorder()
        try:
            yield self._recorder
        finally:
            self._recorder = None
