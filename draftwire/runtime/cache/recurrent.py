"""A row's recurrent state. It trails the row, and the inputs since then are kept, so rolling back drops inputs."""

from typing import NamedTuple

from torch import Tensor


class RecurrentRow(NamedTuple):
    """One row's share of a pass. Its inputs are `past` and then its `count` new ones. All is contiguous fp32.

    The first `kernel - 1` inputs only feed the convolution. Each later one is a step, and new ones give an output.
    """

    state: Tensor  # [layers, value heads, key_dim, value_dim], before the first step
    past: Tensor  # [kernel - 1 + steps to replay, layers, width]; never written
    count: int
    settle: int  # after this many steps the state is written to `settled`; with 0, nothing is
    settled: Tensor  # may be `state` itself
    kept: Tensor  # receives all the inputs but the first `settle`
