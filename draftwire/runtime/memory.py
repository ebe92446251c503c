"""Allocates large host tensors in huge pages."""

import contextlib
import math
import mmap
import weakref

import torch

_HUGE_PAGE = 2 << 20
_MAX_REGIONS = 16_000  # each takes up to three of the 65,530 mappings that Linux allows a process

_regions: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _mapped(size: int) -> torch.Tensor:
    """Map zeros that ask for huge pages, and that return to the OS when they are freed."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _regions.add(region)
    start = -torch.frombuffer(region, dtype=torch.uint8, count=1).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError, AttributeError):  # the system may have huge pages off, or lack them
        region.madvise(mmap.MADV_HUGEPAGE, start, size)
    return torch.frombuffer(region, dtype=torch.uint8, count=size, offset=start)


def host_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialised tensor, in huge pages if it is large enough."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or len(_regions) >= _MAX_REGIONS:
        return torch.empty(shape, dtype=dtype)
    return _mapped(size).view(dtype).view(shape)


class Arena:
    """Packs weights side by side, so that small ones get huge pages too. Memory that is never written costs nothing."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, size: int) -> torch.Tensor:
        if size > len(self._free):
            self._free = _mapped(max(size, 128 * _HUGE_PAGE))
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken
