"""The types that a model family's file is written with. families/README.md says how to add a family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from draftwire.errors import require
from draftwire.sources.blocks import Activation, AttentionSpec, BlockSpec, ExpertsSpec, Scales, unsupported_if
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys
from draftwire.sources.rope import Rope

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
"""The values of transformers' `layer_types`."""

_ACTIVATIONS = {"silu": Activation.SILU, "swish": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU}


class HfConfig(ConfigDict):
    """A language model's config.json over its family's defaults, with methods that check what they read."""

    def size(self, key: str, limit: int = 1 << 20) -> int:
        """Return a whole number from 1 to `limit`."""
        value = int(self[key])
        require(0 < value <= limit, f"config.json: {key} is {value}, and must be from 1 to {limit}")
        return value

    def factor(self, key: str) -> float:
        """Return a positive, finite number."""
        value = float(self[key])
        require(1e-9 < value < 1e9, f"config.json: {key} is {value}, and must be between 1e-9 and 1e9")
        return value

    @property
    def norm_eps(self) -> float:
        value = float(self["rms_norm_eps"])
        require(0 <= value <= 1, f"config.json: rms_norm_eps is {value}, and must be from 0 to 1")
        return value

    def soft_cap(self, key: str) -> float:
        """Return a cap on scores or logits, or 0 if there is none."""
        return self.factor(key) if self.get(key) else 0.0

    def local_experts(self, activation: Activation, has_biases: bool = False) -> ExpertsSpec:
        """Return a layer's routed experts, from Mixtral's keys."""
        num_experts = self.size("num_local_experts")
        top_k = self.size("num_experts_per_tok", num_experts)
        return ExpertsSpec(num_experts, top_k, self.size("intermediate_size"), activation, has_biases=has_biases)

    def biased_roles(self) -> set[str]:
        """Return the roles of the projections that have a bias, from Llama's keys."""
        roles = {"qkv", "out"} if self.get("attention_bias") else set()
        return roles | ({"gate_up", "down"} if self.get("mlp_bias") else set())

    def activation(self, key: str = "hidden_act") -> Activation:
        unsupported_if(self[key] not in _ACTIVATIONS, f"the activation {self[key]!r}")
        return _ACTIVATIONS[self[key]]

    def layer_type(self, layer: int, default: str, allowed: str = SLIDING) -> str:
        """Return a layer's entry in `layer_types`, which must be `FULL` or `allowed`."""
        types = self.get("layer_types")
        require(not types or len(types) == self["num_hidden_layers"], "config.json has not one type for each layer")
        found: str = types[layer] if types else default
        unsupported_if(found not in (FULL, allowed), f"layers of the type {found!r} in this family")
        return found

    def attention(
        self, sliding: bool = False, rope: Rope | None = None, *, partial_rotary: bool = False, **overrides: Any
    ) -> AttentionSpec:
        """Read attention from Llama's keys. `overrides` sets fields of the result.

        `partial_rotary` says whether the family's code in transformers can rotate only part of each head.
        """
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads") if self.get("num_key_value_heads") else heads
        head_dim = HfConfig(head_dim=self.get("head_dim") or self["hidden_size"] // heads).size("head_dim", 1 << 12)
        require(heads % kv_heads == 0, "config.json: the KV heads do not divide the attention heads")
        require(head_dim % 2 == 0, "config.json: rotary attention needs an even head width")
        rope = rope or Rope.from_config(self)
        frequencies = rope.frequencies(head_dim)
        is_partial = 2 * len(frequencies) < head_dim
        unsupported_if(is_partial and not partial_rotary, "rotary on part of each head in this family")
        fields: dict[str, Any] = {
            "scale": float(1 / np.sqrt(np.float32(head_dim))),
            "eps": self.norm_eps,
            "amplitude": rope.amplitude,
            "scaled_context": rope.scaled_context,
            "window": self.size("sliding_window", 1 << 30) if sliding and self["sliding_window"] else 0,
        }
        return AttentionSpec(heads, kv_heads, head_dim, frequencies=frequencies, **fields | overrides)

    def dense_block(self, attention: AttentionSpec) -> BlockSpec:
        """Return a block of this attention and a gated MLP, with Llama's tensor names."""
        return BlockSpec(attention, self.size("intermediate_size"), self.activation())


@dataclass(frozen=True)
class GgufArchitecture:
    """How llama.cpp's converter stores a family.

    The two tables map GGUF's tensor names to Hugging Face's. A name stands for a module's weight and bias, unless it
    is given in full.
    """

    name: str  # the value of general.architecture
    read_config: Callable[[GgufKeys], ConfigDict]
    block_tensors: Mapping[str, str]
    model_tensors: Mapping[str, str] = field(default_factory=dict)  # beyond the embeddings, final norm and output
    interleaved_rope: bool = False  # rows j and j + d/2 of each query and key head are stored as rows 2j and 2j + 1
    gated_queries: bool = False  # the query matrix has twice the rows
    selected_by: str = ""  # a key that tells this family's files from the others of the same architecture
    may_tie: bool = True  # a file without output.weight uses its embeddings instead


@dataclass(frozen=True)
class Family:
    """All that the native decoder knows about one `model_type` of transformers."""

    model_type: str
    defaults: Mapping[str, Any]  # what transformers assumes where a config leaves a key out
    read_block: Callable[[HfConfig, int], BlockSpec]  # takes the layer's index
    gguf: GgufArchitecture | None = None
    read_scales: Callable[[HfConfig], Scales] = lambda config: Scales()
    norm_offset: float = 0.0  # is added to each norm's stored weight; GGUF stores the sum
    nested_in: str = ""  # the multimodal `model_type` whose `text_config` is of this family
    biased_roles: Callable[[HfConfig], set[str]] = HfConfig.biased_roles
