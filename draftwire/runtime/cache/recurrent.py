"""A row's recurrent state. It lags the row by a few tokens, whose inputs are kept, so a rollback drops inputs."""

import copy
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.memory import host_empty


class RecurrentRow(NamedTuple):
    """One row's part of a pass. Its inputs are `past` and then its `count` new ones. All is contiguous fp32.

    The first `kernel - 1` inputs only feed the convolution. Each later one is a step, and new ones give an output.
    """

    state: Tensor  # [layers, value heads, key_dim, value_dim], before the first step
    past: Tensor  # [kernel - 1 + steps to replay, layers, width]; never written
    count: int  # type: ignore[assignment]
    settle: int  # after this many steps the state is written to `settled`; with 0, nothing is
    settled: Tensor  # may be `state` itself
    kept: Tensor  # receives all the inputs but the first `settle`


@dataclass(frozen=True)
class RecurrentLayout:
    state_shape: tuple[int, int, int, int]  # layers, value heads, key_dim, value_dim
    history: int  # the earlier inputs that the convolution reads
    width: int
    device: torch.device

    @functools.cached_property
    def zeros(self) -> Tensor:
        return self.new_state().zero_()

    def new_state(self) -> Tensor:
        if self.device.type == "cpu":
            return host_empty(self.state_shape, torch.float32)
        return torch.empty(self.state_shape, dtype=torch.float32, device=self.device)

    def new_inputs(self, count: int) -> Tensor:
        return torch.empty(count, self.state_shape[0], self.width, dtype=torch.float32, device=self.device)

    def nbytes(self, trailing: int) -> int:
        """Return the bytes of a state that lags its row by `trailing` tokens."""
        return 4 * (math.prod(self.state_shape) + (self.history + trailing) * self.state_shape[0] * self.width)


class RecurrentState:
    """The state after `min_rollback_length` tokens, and the inputs from there on."""

    def __init__(self, layout: RecurrentLayout) -> None:
        self.layout, self.min_rollback_length = layout, 0
        self._state, self._past = layout.zeros, layout.new_inputs(layout.history).zero_()
        self._owned = False  # whether nothing else holds the state, so that it can be written in place

    def buffers(self) -> dict[int, int]:
        held = [self._past] if self._state is self.layout.zeros else [self._past, self._state]
        return {id(tensor): tensor.nbytes for tensor in held}

    def truncate(self, length: int) -> None:
        self._past = self._past[: self.layout.history + length - self.min_rollback_length]

    def fork(self, length: int) -> "RecurrentState":
        self._owned = False
        return copy.copy(self)

    def extend(self, length: int, count: int, min_length: int) -> RecurrentRow:
        state, past, settle = self._state, self._past, max(0, min_length - self.min_rollback_length)
        if settle and not self._owned:
            self._state, self._owned = self.layout.new_state(), True
        self._past = self.layout.new_inputs(len(past) + count - settle)
        self.min_rollback_length += settle
        return RecurrentRow(state, past, count, settle, self._state, self._past)

    def tensors(self, length: int) -> dict[str, Tensor]:
        return {"state": self._state.cpu(), "inputs": self._past.cpu()}

    def load(self, length: int, tensors: Mapping[str, Tensor]) -> None:
        layout, state, past = self.layout, tensors["state"], tensors["inputs"]
        self.min_rollback_length = length - (len(past) - layout.history)
        fits = state.shape == layout.state_shape and past.shape[1:] == self._past.shape[1:]
        require(fits and 0 <= self.min_rollback_length <= length, "the recurrent state has another shape")
        self._state, self._past = layout.new_state().copy_(state), layout.new_inputs(len(past)).copy_(past)
