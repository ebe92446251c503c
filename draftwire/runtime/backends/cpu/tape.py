"""Kernel calls as data, so that a whole pass can be recorded once and then run in one call.

Between two ops Python would have to win the GIL back from the event loop, with caches that the
weights have just flushed. On a small model that is a third of the pass.
"""

import struct
import weakref
from collections import defaultdict
from enum import IntEnum

import torch
from torch import Tensor

WORDS = 16  # in a step: its op, then the fields of its job in the order of csrc/kernels.h


class Op(IntEnum):
    LINEAR = 0
    NORM = 1
    GATED_SILU = 2
    LOGSUMEXP = 3
    ATTENTION = 4
    SAMPLE = 5
    CONDENSE = 6


def word(value: float) -> int:
    """The bits of a double."""
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


def encode(op: Op, *fields: int) -> bytes:
    return struct.pack(f"{WORDS}q", op, *fields, *[0] * (WORDS - 1 - len(fields)))


class Tape:
    """Recorded steps, and the buffers that they write."""

    def __init__(self) -> None:
        self.steps = bytearray()
        self._free: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)

    def empty(self, *shape: int) -> Tensor:
        """Steps run in the order that they were recorded, so a buffer is free once Python drops its tensor."""
        free = self._free[shape]
        buffer = free.pop() if free else torch.empty(*shape, dtype=torch.float32)
        view = buffer.view(shape)
        weakref.finalize(view, free.append, buffer).atexit = False
        return view
