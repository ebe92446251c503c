"""The Gumbel noise of keyed sampling in torch ops. csrc/sample.h is the same function in C."""

from collections.abc import Sequence

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15


def _signed(value: int) -> int:
    """Return the int64 with the same bits. torch has no unsigned 64-bit arithmetic, but signed wraps alike."""
    return (value + 2**63) % 2**64 - 2**63


def _shift(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & ((1 << 64 - bits) - 1)


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shift(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ _shift(z, 27)) * _signed(0x94D049BB133111EB)
    return z ^ _shift(z, 31)


def uniform(bits: Tensor) -> Tensor:
    """Map random bits to (k + 0.5) / 2**52, which is exact in fp64 and so strictly inside (0, 1)."""
    return (_shift(bits, 12).double() + 0.5) * 2.0**-52


def keys(draws: Sequence[tuple[int, int]]) -> Tensor:
    """Return the noise key of each (seed, position)."""
    seeds, steps = torch.tensor([(_signed(seed + _GOLDEN), _signed((at + 1) * _GOLDEN)) for seed, at in draws]).T
    return _mix(_mix(seeds) + steps)


def gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """Return the noise of each token id under each key: [keys, ids]."""
    return -torch.log(-torch.log(uniform(_mix((ids + 1) * _signed(_GOLDEN) + keys[:, None]))))
