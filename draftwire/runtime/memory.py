"""Large host tensors."""

import contextlib
import math
import mmap

import torch

_HUGE_PAGE = 2 << 20


def host_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that is streamed through often. Big ones ask for huge pages and go back to the OS when freed."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype)
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(region, dtype=torch.uint8, count=1).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # the kernel may have huge pages off
        region.madvise(mmap.MADV_HUGEPAGE, start, size)
    return torch.frombuffer(region, dtype=dtype, count=count, offset=start).view(shape)


class Arena:
    """Packs small tensors side by side, so that they get huge pages too."""

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= _HUGE_PAGE:
            return host_empty(shape, dtype)
        if size > len(self._left):
            self._left = host_empty((16 * _HUGE_PAGE,), torch.uint8)
        taken, self._left = self._left[:size], self._left[size + -size % 64 :]
        return taken.view(dtype).view(shape)
