"""Descriptions of the native decoder's blocks. A block is a mixer (attention or DeltaNet), an MLP and their norms."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from draftwire.errors import Code, require


def unsupported_if(condition: object, feature: str) -> None:
    """Raise UNIMPLEMENTED for a feature that the blocks cannot describe. transformers then runs the model."""
    require(not condition, f"the native decoder lacks {feature}", Code.UNIMPLEMENTED)


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # in its tanh form
    SIGMOID = 2
    CLAMPED_SWIGLU = 3  # gpt-oss's: g * sigmoid(1.702 * g) * (v + 1), with g at most 7 and v from -7 to 7


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention with rotary positions (RoPE). Layers with equal specs share a page table."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies the attention scores
    eps: float  # of the norms of queries, keys and values
    frequencies: tuple[float, ...]  # radians per position; column i rotates with column i + len(frequencies)
    amplitude: float = 1.0  # multiplies the cosines and sines
    scaled_context: int = 0  # the longest context, where the rope's scaling decides it
    window: int = 0  # a query sees this many positions, its own among them; 0 sees the whole row
    soft_cap: float = 0.0  # if set, a scaled score s becomes soft_cap * tanh(s / soft_cap)
    value_norm: bool = False  # values are RMS-normed, with no weight
    query_growth: float = 0.0  # a query is multiplied by 1 + query_growth * ln(1 + position // query_growth_period)
    query_growth_period: int = 1

    @property
    def rotary_rows(self) -> int:
        """The rows of a token's rotary table: cosines and sines, and then the queries' own if those differ."""
        return 4 if self.query_growth else 2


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
        """The width of the convolution's input: queries, keys and values side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def width(self) -> int:
        """The width of a token's input: the channels, then each value head's beta, then each one's time step."""
        return self.channels + 2 * self.value_heads


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts: gated MLPs, of which each token takes the `top_k` that the router scores highest."""

    num_experts: int
    top_k: int
    intermediate_size: int
    activation: Activation
    renormalize: bool = True  # the softmax is over the chosen experts, not over all
    has_biases: bool = False


class PerLayerInputSpec(NamedTuple):
    """A second token embedding, of which each block gets its own slice, and the names of its modules."""

    size: int
    embeddings: str  # these three are outside the blocks
    input_projection: str
    input_norm: str
    gate: str  # these two are in each block
    out: str


class NormNames(NamedTuple):
    """The tensor name of each norm in a block, without the block's prefix. An empty name means no such norm."""

    mixer: str = "input_layernorm.weight"
    queries: str = ""
    keys: str = ""
    feed_forward: str = "post_attention_layernorm.weight"
    router: str = ""  # if set, these two replace `feed_forward` for the router and for the experts
    experts: str = ""
    # The rest norm an output before it is added to the residual stream.
    after_mixer: str = ""
    after_mlp: str = ""
    after_experts: str = ""
    after_feed_forward: str = ""
    after_per_layer_input: str = ""


class ModuleNames(NamedTuple):
    """The names of a block's other modules, without the block's prefix.

    `qkv` and `gate_up` name one module for each part, or one fused module whose rows are the parts in order.
    """

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"
    sinks: str = ""  # a score for each head, which joins the softmax and has no value
    deltanet: str = ""  # holds conv1d, A_log, dt_bias and norm
    deltanet_gate: str = ""
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_gate: str = ""  # has one output, whose sigmoid multiplies the MLP's
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    experts_gate_up: str = "gate_up_proj"  # these four are below `experts`; the first holds both of the next two
    experts_gate: str = "gate_proj"
    experts_up: str = "up_proj"
    experts_down: str = "down_proj"
    experts_interleaved: bool = False  # as gpt-oss stores them: [inputs, outputs], with gate and up by turns
    expert_scales: str = ""
    output_scale: str = ""  # one number that multiplies the block's output; it needs `NormNames.after_feed_forward`


@dataclass(frozen=True)
class BlockSpec:
    mixer: AttentionSpec | DeltaNetSpec
    intermediate_size: int  # of the MLP, or 0 if there are only experts
    activation: Activation
    experts: ExpertsSpec | None = None
    norms: NormNames = field(default_factory=NormNames)
    modules: ModuleNames = field(default_factory=ModuleNames)
    gated_queries: bool = False  # each head's rows of the query projection are followed by its output gate's
    kv_source_layer: int | None = None  # the earlier block whose KV cache it reads, having none of its own
    per_layer_input: PerLayerInputSpec | None = None


class Scales(NamedTuple):
    """The constants that a model applies to its activations."""

    embedding: float = 1.0  # multiplies the token embeddings
    residual: float = 1.0  # multiplies what each mixer and MLP adds to the residual stream
    logit_divisor: float = 1.0
    logit_cap: float = 0.0  # if set, a logit x becomes logit_cap * tanh(x / logit_cap)
