"""What the native decoder is made of, as data. A block is a mixer, a feed-forward and their norms."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple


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
    context: int = 0  # the positions that the rope was stretched to, if it was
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
    tiled: bool = False  # as GGUF orders them, value head h uses key head h % key_heads instead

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


class Norms(NamedTuple):
    """The tensor of each norm in a block, below its prefix. A block lacks the norms that have no name."""

    mixer: str = "input_layernorm.weight"
    queries: str = ""
    keys: str = ""
    feed_forward: str = "post_attention_layernorm.weight"
    router: str = ""  # with these two, the router and the experts norm the block's state for themselves
    experts: str = ""
    # The rest norm an output before it is added.
    after_mixer: str = ""
    after_dense: str = ""
    after_experts: str = ""
    after_feed_forward: str = ""
    after_layer_input: str = ""


class Modules(NamedTuple):
    """Where the rest of a block is, below its prefix."""

    dense: str = "mlp"
    dense_gate: str = ""  # one output, whose sigmoid weighs the dense part
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    expert_scales: str = ""
    scale: str = ""  # one number, which multiplies the block's result; it needs `Norms.after_feed_forward`


@dataclass(frozen=True)
class BlockSpec:
    mixer: AttentionSpec | DeltaNetSpec
    inner: int  # the width of the dense feed-forward, or 0 if there are only experts
    activation: Activation
    experts: ExpertsSpec | None = None
    norms: Norms = field(default_factory=Norms)
    modules: Modules = field(default_factory=Modules)
    output_gate: bool = False  # the query projection holds a gate for each head's output too
    keys_as_values: bool = False  # one projection gives both
    keys_from: int | None = None  # the earlier block whose keys and values it reads, having none of its own
    layer_input: int = 0  # the width of a second embedding, which each block has its own of
