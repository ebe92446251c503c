"""The handful of ops that the decoder is written over. Activations are contiguous fp32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.runtime.backends.mixers import AttentionBatch, DeltaNetBatch, MixerPass
from draftwire.runtime.cache.paged import KVLayout
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat
from draftwire.sampling import Sampling
from draftwire.sources.blocks import Activation, AttentionSpec, ExpertsSpec

NO_TOKEN = -1
UNREAD_CONFIDENCE = 0.8
"""What a drafter takes a cell's confidence to be. It reads its picks only when, by that, a row would stop."""
GROUP = 64
"""Outputs that are packed together."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of shape [outputs, inputs], in the layout of the ops that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None

    @property
    def dense(self) -> bool:
        return False


@dataclass(frozen=True, slots=True)
class Experts:
    """One layer's experts. A backend that lays them out in its own way extends this."""

    spec: ExpertsSpec
    up: Sequence[Matrix]  # each expert's gate above its up projection
    down: Sequence[Matrix]
    scales: Tensor | None  # [experts], a factor of each one's weight


class Pick(NamedTuple):
    """How to pick the token that will stand at `position`."""

    sampling: Sampling
    position: int
    banned: Sequence[int] = ()  # at most two columns of the logits


class PendingPicks(NamedTuple):
    """Picks that may still be under way."""

    cells: Sequence[int]  # each stands for its row's token in a later pass of the same ops, and nowhere else
    read: Callable[[], tuple[list[int], list[float]]]  # waits, and returns what `sample` does


LayerStack = Callable[..., tuple[Tensor, ...]]
"""Layers as `stack(x, mixers, *more)`, written in nothing but ops. Every tensor in and out is [tokens, some width]."""


class Ops(ABC):
    """One compute queue. Only one thread at a time may use it."""

    name: str
    device: torch.device
    threads: int
    exact: bool
    """Whether a row's results are bit-identical whatever else is in the pass."""
    needs_invariance_check = False
    """Whether it is meant to be exact, but only a trial of each model on this device can tell."""
    keeps_tokens_on_device = False
    """Whether `pick` leaves its tokens on the device, so that a pass over its cells is queued without a wait."""

    def activate(self) -> None:
        """Makes this the queue that the calling thread's work goes to."""

    def wait(self) -> None:
        """Returns when the work that was submitted has ended."""

    def problem(self) -> str | None:
        """Why it can do no more work, if so. Any thread may ask."""
        return None

    def close(self) -> None:
        """After the last op."""

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. The function that is returned waits for it."""
        return tensor.cpu

    def select_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x.index_select(0, self.upload(torch.tensor(rows, dtype=torch.int64)))

    def load_embeddings(self, table: StoredMatrix, packed: Matrix | None = None) -> StoredMatrix | Matrix:
        """A stored table of embeddings, where `embed` can read it. `packed` has the same rows, and may serve."""
        return StoredMatrix(table.format, table.data.to("cpu" if table.format.quantised else self.device, copy=True))

    def embed(self, table: StoredMatrix | Matrix, tokens: Sequence[int]) -> Tensor:
        assert isinstance(table, StoredMatrix)
        return (
            self.upload(table[tokens].floats())
            if table.format.quantised
            else self.select_rows(table.data, tokens).float()
        )

    def page_layout(self, spec: AttentionSpec, layers: int, dtype: torch.dtype) -> KVLayout:
        return KVLayout(layers, spec.kv_heads, spec.head_dim, dtype, self.device)

    def replayable(self, stack: LayerStack) -> LayerStack:
        """The same function with less overhead. Its results may be overwritten by its next call."""
        return stack

    @abstractmethod
    def pack(
        self,
        parts: Sequence[StoredMatrix],
        bias: Tensor | None = None,
        *,
        quantization: WeightFormat | None = None,
        dense: bool = True,
    ) -> Matrix:
        """Stacks stored weights and lays them out for `linear`. Only `quantization` may round them.

        `dense` allows a smaller layout in bytes, in which the order of a sum depends on the weights of its `GROUP`.
        """

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """(RMS norm of each run of len(weight) columns * weight + residual) * scale."""

    @abstractmethod
    def gated(self, x: Tensor, activation: Activation, values: Tensor | None = None) -> Tensor:
        """activation(x) * values, where x may be one column. Without `values`, they are the second half of x."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap). It may overwrite x."""

    def pack_experts(
        self,
        spec: ExpertsSpec,
        stored: Sequence[tuple[StoredMatrix, StoredMatrix, StoredMatrix]],
        scales: Tensor | None = None,
        *,
        quantization: WeightFormat | None = None,
    ) -> Experts:
        """From each expert's gate, up and down projections."""
        up = [self.pack([gate, up], quantization=quantization) for gate, up, _ in stored]
        return Experts(spec, up, [self.pack([down], quantization=quantization) for *_, down in stored], scales)

    @abstractmethod
    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        """The residual plus the weighted outputs of each token's experts, in the order of their numbers.

        `scores` is the router's logits, [tokens, experts]. Of equal ones the lowest number is chosen.
        """

    @abstractmethod
    def begin(self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None) -> MixerPass:
        """Prepares a pass. The rows are the same, and in the same order, in each of the arguments."""

    @abstractmethod
    def logsumexp(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, logits: Tensor, picks: Sequence[Pick], ids: Tensor | None = None) -> tuple[list[int], list[float]]:
        """Each row's token, or NO_TOKEN if its logits are unusable, and how clearly it won, in [0, 1].

        `ids` gives the token of each column when the logits cover only part of the vocabulary.
        """

    def pick(self, logits: Tensor, picks: Sequence[Pick], ids: Tensor | None = None) -> PendingPicks:
        """Starts `sample`."""
        found = self.sample(logits, picks, ids)
        return PendingPicks([max(token, 0) for token in found[0]], lambda: found)
