"""The interface of a backend: the ops that the decoder is written in. Activations are contiguous fp32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.runtime.backends.mixers import AttentionBatch, DeltaNetBatch, MixerPass
from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.weight_cache import WeightCache
from draftwire.runtime.weights.formats import StoredExperts, StoredMatrix, WeightFormat
from draftwire.sampling import Sampling
from draftwire.sources.blocks import Activation, AttentionSpec, ExpertsSpec

NO_TOKEN = -1
UNREAD_CONFIDENCE = 0.8
"""The confidence that a drafter assumes for a token that is still on the device."""
GROUP = 64
"""The number of outputs that are packed together."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of shape [outputs, inputs], in the layout of the ops that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None

    @property
    def compressed(self) -> bool:
        return False


@dataclass(frozen=True, slots=True)
class Experts:
    """One layer's experts. A backend that lays them out in its own way extends this."""

    spec: ExpertsSpec
    up: Sequence[Matrix]  # each expert's gate above its up projection
    down: Sequence[Matrix]
    scales: Tensor | None  # [experts], a factor of each one's weight


class SampleRequest(NamedTuple):
    """The parameters for sampling the token at `position`."""

    sampling: Sampling
    position: int
    banned: Sequence[int] = ()  # at most two columns of the logits


Samples = tuple[list[int], list[float]]
"""Each row's token, or NO_TOKEN if its logits are unusable, and each token's confidence in [0, 1]."""


class PendingSamples(NamedTuple):
    """Sampled tokens that the device may still be computing."""

    cells: Sequence[int]  # feed cells: a later pass of the same ops takes each as its row's token
    read: Callable[[], Samples]  # waits for the device


LayerStack = Callable[..., tuple[Tensor, ...]]
"""A function `stack(x, mixers, *more)` that calls only ops. Every tensor in and out is [tokens, some width]."""


class Ops(ABC):
    """A backend with its compute queue. Only one thread at a time may use it."""

    name: str
    device: torch.device
    threads: int
    exact: bool
    """Whether a row's results are bit-identical whatever else is in the pass."""
    best_kv_dtype = "float16"
    """The type of two bytes on which its attention is fastest."""
    needs_invariance_check = False
    """Whether `exact` must be confirmed by running each model on this device."""
    keeps_tokens_on_device = False
    """Whether `start_sampling` leaves its tokens on the device, so that a pass over them is queued without a wait."""

    def activate(self) -> None:
        """Send the calling thread's work to this backend's queue."""

    def wait(self) -> None:
        """Wait until all submitted work has ended."""

    def problem(self) -> str | None:
        """Return why it can do no more work, or None. Any thread may call this."""
        return None

    def use_weight_cache(self, cache: WeightCache | None) -> None:
        """Take packed matrices from this cache from now on, if the backend can."""

    def close(self) -> None:
        """Release the backend, after the last op."""

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start a copy to the host, and return a function that waits for it."""
        return tensor.cpu

    def select_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x.index_select(0, self.upload(torch.tensor(rows, dtype=torch.int64)))

    def load_embeddings(self, table: StoredMatrix, packed: Matrix | None = None) -> StoredMatrix | Matrix:
        """Put a table of embeddings where `embed` can read it. `packed` has the same rows, and may be reused."""
        return StoredMatrix(table.format, table.data.to("cpu" if table.format.quantised else self.device, copy=True))

    def embed(self, table: StoredMatrix | Matrix, tokens: Sequence[int]) -> Tensor:
        assert isinstance(table, StoredMatrix)
        if table.format.quantised:
            return self.upload(table[tokens].floats())
        return self.select_rows(table.data, tokens).float()

    def page_layout(self, spec: AttentionSpec, layers: int, dtype: torch.dtype) -> KVLayout:
        return KVLayout(layers, spec.kv_heads, spec.head_dim, dtype, self.device)

    def replayable(self, stack: LayerStack) -> LayerStack:
        """Return the same function with less overhead, as a CUDA graph does. A call may overwrite earlier results."""
        return stack

    @abstractmethod
    def pack(
        self, parts: Sequence[StoredMatrix], bias: Tensor | None = None, *, quantization: WeightFormat | None = None
    ) -> Matrix:
        """Concatenate stored weights and lay them out for `linear`. Only `quantization` may round them."""

    def pack_uncompressed(self, parts: Sequence[StoredMatrix], bias: Tensor | None = None) -> Matrix:
        """Pack without lossless compression, under which the order of a sum depends on the weights of its `GROUP`."""
        return self.pack(parts, bias)

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """Return (rms_norm(x) * weight + residual) * scale. Each run of len(weight) columns is normed by itself."""

    @abstractmethod
    def gated(self, x: Tensor, activation: Activation, values: Tensor | None = None) -> Tensor:
        """Return activation(x) * values, where x may be one column. By default the values are x's second half."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Return cap * tanh(x / cap). It may overwrite x."""

    def pack_experts(
        self, spec: ExpertsSpec, stored: StoredExperts, scales: Tensor | None, quantization: WeightFormat | None = None
    ) -> Experts:
        """Pack a layer's experts."""

        def each_expert(stack: Sequence[Sequence[StoredMatrix]], biases: Tensor | None) -> list[Matrix]:
            own = [None] * len(stack) if biases is None else biases.unbind()
            return [self.pack(parts, bias, quantization=quantization) for parts, bias in zip(stack, own, strict=True)]

        up = each_expert(stored.gate_up, stored.gate_up_bias)
        return Experts(spec, up, each_expert(stored.down, stored.down_bias), scales)

    @abstractmethod
    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        """Return the residual plus the weighted outputs of each token's experts, summed in ascending order.

        `scores` is the router's logits, [tokens, experts]. A tie goes to the lowest expert.
        """

    @abstractmethod
    def begin(self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None) -> MixerPass:
        """Prepare the mixers of a pass. Each argument has the same rows in the same order."""

    @abstractmethod
    def logsumexp(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, logits: Tensor, picks: Sequence[SampleRequest], ids: Tensor | None = None) -> Samples:
        """Sample a token for each row. `ids` gives each column's token if the logits cover part of the vocabulary."""

    def start_sampling(
        self, logits: Tensor, picks: Sequence[SampleRequest], ids: Tensor | None = None
    ) -> PendingSamples:
        """Start `sample` without waiting for it."""
        found = self.sample(logits, picks, ids)
        return PendingSamples([max(token, 0) for token in found[0]], lambda: found)
