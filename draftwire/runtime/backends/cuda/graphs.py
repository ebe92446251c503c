"""Runs a model's layers from recordings, one for each padded shape, since launching them takes longer than they do."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from draftwire.runtime.backends.cuda.mixers import TritonPass
from draftwire.runtime.backends.mixers import MixerPass
from draftwire.runtime.backends.ops import LayerStack

Work = Callable[[], tuple[Tensor, ...]]
Record = Callable[[Work], Work]
"""Records work without doing it. What it returns does it, on whatever is then at the addresses that it used."""

_MAX_TOKENS = 256  # a larger pass is long enough to hide its launches
_MAX_GRAPHS = 128


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Work


class Graphs:
    """A `LayerStack`."""

    def __init__(self, stack: LayerStack, record: Record) -> None:
        self._stack, self._record = stack, record
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def __call__(self, x: Tensor, mixers: MixerPass, *more: Tensor) -> tuple[Tensor, ...]:
        assert isinstance(mixers, TritonPass)
        graph = self._graphs.get(mixers.shape)
        if graph:
            for fixed, given in zip(graph.inputs, (x, *more, *mixers.tables), strict=True):
                fixed[: len(given)] = given  # the padding keeps what it had, and no position reads another's
            return tuple(output[: len(x)] for output in graph.replay())
        outputs = self._stack(x, mixers, *more)  # this compiles any kernel that is new, which a recording could not
        if mixers.tokens <= _MAX_TOKENS and len(self._graphs) < _MAX_GRAPHS:
            inputs, blank = [each.new_zeros(mixers.tokens, each.shape[1]) for each in (x, *more)], mixers.blank()
            replay = self._record(lambda: self._stack(inputs[0], blank, *inputs[1:]))
            self._graphs[mixers.shape] = _Graph(inputs + blank.tables, replay)
        return outputs
