"""Runs a model's layers as CUDA graphs, one for each padded shape, since a launch takes longer than its kernel."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from draftwire.runtime.backends.cuda.mixers import TritonPass
from draftwire.runtime.backends.mixers import MixerPass
from draftwire.runtime.backends.ops import LayerStack

GraphFunction = Callable[[], tuple[Tensor, ...]]
Capture = Callable[[GraphFunction], GraphFunction]
"""Captures a function as a graph, and returns one that replays it on whatever is then at the same addresses."""

_MAX_TOKENS = 256  # a larger pass is long enough to hide its launches
_MAX_GRAPHS = 128


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: GraphFunction


class Graphs:
    """A `LayerStack` that captures a graph for each new shape, and replays it from then on."""

    def __init__(self, stack: LayerStack, capture: Capture) -> None:
        self._stack, self._capture = stack, capture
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
            inputs, empty_pass = (
                [each.new_zeros(mixers.tokens, each.shape[1]) for each in (x, *more)],
                mixers.empty_copy(),
            )
            replay = self._capture(lambda: self._stack(inputs[0], empty_pass, *inputs[1:]))
            self._graphs[mixers.shape] = _Graph(inputs + empty_pass.tables, replay)
        return outputs
