"""Runs the layers of decode and verify passes from recordings, one for each padded shape."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from draftwire.runtime.backends.ops import Attention, Stack
from draftwire.runtime.backends.paged_attention import SHORT_TOKENS, PagedAttention, Shape

Work = Callable[[], tuple[Tensor, ...]]
Record = Callable[[Work], Work]
"""Records work on fixed tensors. What it returns does the same again on their present contents."""

_MAX_TOKENS = 512  # a larger pass is long enough to hide its launches
_MAX_GRAPHS = 256


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Graph(NamedTuple):
    x: Tensor
    attention: PagedAttention
    replay: Work


class Graphs:
    """A `Stack`."""

    def __init__(self, stack: Stack, record: Record) -> None:
        self._stack, self._record = stack, record
        self._graphs: dict[Shape, _Graph] = {}
        self._pool_size = 0

    def __call__(self, x: Tensor, attention: Attention) -> tuple[Tensor, ...]:
        assert isinstance(attention, PagedAttention)
        shape, pool_size = attention.shape, len(attention.layout.pool.data)
        if pool_size != self._pool_size:  # the pool has moved, and recordings hold its old address
            self._graphs, self._pool_size = {}, pool_size
        graph = self._graphs.get(shape)
        if graph:
            graph.x[: len(x)], graph.x[len(x) :] = x, graph.x.new_zeros(())
            graph.attention.indices.copy_(attention.indices)
            graph.attention.rotary.copy_(attention.rotary)
        elif self._worth_recording(shape):
            padded = x.new_zeros(shape.tokens, x.shape[1])
            padded[: len(x)] = x
            fixed = replace(attention, indices=attention.indices.clone(), rotary=attention.rotary.clone())
            graph = self._graphs[shape] = _Graph(padded, fixed, self._record(lambda: self._stack(padded, fixed)))
        else:
            return self._stack(x, attention)
        return tuple(output[: len(x)] for output in graph.replay())

    def _worth_recording(self, shape: Shape) -> bool:
        short = len(shape.blocks) == 1 and shape.blocks[0].queries <= SHORT_TOKENS
        return short and shape.tokens <= _MAX_TOKENS and len(self._graphs) < _MAX_GRAPHS
