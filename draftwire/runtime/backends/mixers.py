"""The interface of attention and DeltaNet, the ops that read and write rows' caches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.cache.paged import PagedRow
from draftwire.runtime.cache.recurrent import RecurrentRow
from draftwire.sources.blocks import AttentionSpec, DeltaNetSpec


class AttentionBatch(NamedTuple):
    """A pass's work for all the attention layers of one spec."""

    spec: AttentionSpec
    layout: KVLayout
    rows: Sequence[PagedRow]
    rotary: Tensor  # on the host: [tokens, spec.rotary_rows, len(spec.frequencies)]


class DeltaNetBatch(NamedTuple):
    """A pass's work for all the DeltaNet layers."""

    spec: DeltaNetSpec
    rows: Sequence[RecurrentRow]


class AttentionWeights(NamedTuple):
    q_norm: Tensor | None = None  # [head_dim], as is the next
    k_norm: Tensor | None = None
    sinks: Tensor | None = None  # [heads]


class DeltaNetWeights(NamedTuple):
    convolution: Tensor  # [kernel, channels], the oldest position first
    rate: Tensor  # [value heads], negative: a step keeps exp(rate * softplus(time step + bias)) of the state
    bias: Tensor  # [value heads]


class MixerPass(ABC):
    """Attention and DeltaNet for the rows of one pass, whose tokens lie row after row."""

    @abstractmethod
    def attend(self, group: int, layer: int, qkv: Tensor, weights: AttentionWeights, stores_kv: bool = True) -> Tensor:
        """Apply the norms and RoPE, store the new keys and values, and attend: [tokens, heads * head_dim].

        `group` indexes the pass's `AttentionBatch`, and `layer` the layers of its pages. Without `stores_kv`, `qkv`
        holds only queries, for keys and values that an earlier call stored. It may overwrite `qkv`.
        """

    @abstractmethod
    def delta_net(self, layer: int, x: Tensor, weights: DeltaNetWeights) -> Tensor:
        """Run DeltaNet: [tokens, spec.width] to [tokens, value_heads * value_dim]. `layer` counts only its layers."""
