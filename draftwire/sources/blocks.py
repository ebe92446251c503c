"""What the native decoder is made of, as data. A block is a mixer, a feed-forward and their norms."""

from dataclasses import dataclass
from enum import IntEnum


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # in its tanh form
    SIGMOID = 2


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention with rotary positions. Layers with equal specs share their pages."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    eps: float  # of the norms of queries, keys and values
    frequencies: tuple[float, ...]  # radians per position; column i turns with column i + len(frequencies)
    amplitude: float = 1.0  # of the cosines and sines
    window: int = 0  # a query sees this many positions, its own among them; 0 sees the whole row
    soft_cap: float = 0.0  # if set, a scaled score s becomes soft_cap * tanh(s / soft_cap)
    value_norm: bool = False  # values are RMS-normed, with no weight


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet behind a causal convolution. Value head h uses key head h // (value_heads / key_heads)."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # positions that the convolution spans

    @property
    def channels(self) -> int:
        """Queries, keys and values side by side, which is what is convolved."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def width(self) -> int:
        """A token's inputs: the channels, then a write strength for each value head, then a time step for each."""
        return self.channels + 2 * self.value_heads


@dataclass(frozen=True)
class ExpertsSpec:
    """Gated feed-forwards, of which each token takes the `top_k` that its router scores highest."""

    count: int
    top_k: int
    inner: int
    activation: Activation
    normalised: bool = True  # the softmax is over the chosen experts, not over all
