"""The handful of ops that the decoder is written over. Activations are contiguous fp32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.runtime.config import DecoderConfig
from draftwire.runtime.kv_cache import KVCache
from draftwire.sampling import Sampling

NO_TOKEN = -1


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of shape [outputs, inputs], in the layout of the ops that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    scale: Tensor | None = None
    bias: Tensor | None = None


class Pick(NamedTuple):
    """How to pick the token that will stand at `position`."""

    sampling: Sampling
    position: int
    banned: Sequence[int] = ()  # at most two columns of the logits


class Attention(ABC):
    """Attention for the rows of one pass."""

    @abstractmethod
    def __call__(self, layer: int, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None) -> Tensor:
        """Norms and rotates, stores the new keys and values, and attends. It may overwrite `qkv`."""


Stack = Callable[[Tensor, Attention], tuple[Tensor, ...]]
"""Layers as a function of their input, written in nothing but ops."""


class Ops(ABC):
    """One compute queue. Only one thread at a time may use it."""

    name: str
    device: torch.device
    exact: bool
    """Whether a row's results are bit-identical whatever else is in the pass."""

    def replayable(self, stack: Stack) -> Stack:
        """The same function with less overhead. Its results may be overwritten by its next call."""
        return stack

    @abstractmethod
    def pack(self, parts: Sequence[Tensor], bias: Tensor | None = None, *, int8: bool = False) -> Matrix:
        """Stacks stored weights and lays them out for `linear`. Only `int8` may round them."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def gated_silu(self, x: Tensor) -> Tensor:
        """silu(first half of a row) * second half."""

    @abstractmethod
    def attention(self, config: DecoderConfig, rows: Sequence[tuple[KVCache, int]], rotary: Tensor) -> Attention:
        """Prepares a pass that adds so many tokens to each cache."""

    @abstractmethod
    def logsumexp(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, logits: Tensor, picks: Sequence[Pick], ids: Tensor | None = None) -> tuple[list[int], list[float]]:
        """Each row's token, or NO_TOKEN if its logits are unusable, and how clearly it won, in [0, 1].

        `ids` gives the token of each column when the logits cover only part of the vocabulary.
        """
