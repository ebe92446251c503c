"""What a family's description is written with. Settings are a config.json over the family's defaults."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from draftwire.errors import Code, require
from draftwire.sources.blocks import Activation, AttentionSpec, BlockSpec
from draftwire.sources.native.rope import Rope, rope_of

Settings = Mapping[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_ACTIVATIONS = {"silu": Activation.SILU, "swish": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU}


class Family(NamedTuple):
    defaults: Settings  # what transformers assumes where a config leaves a key out
    block: Callable[[Settings, int], BlockSpec]  # by its number
    norm_offset: float = 0.0  # norms store their weights less this
    scaled_embeddings: bool = False  # by the root of their width
    logit_cap: str = ""  # the setting that gives one


def lacking(condition: object, what: str) -> None:
    """Sends the model to transformers."""
    require(not condition, f"the native decoder lacks {what}", Code.UNIMPLEMENTED)


def size(settings: Settings, key: str, most: int = 1 << 20) -> int:
    value = int(settings[key])
    require(0 < value <= most, f"config.json: {key} is {value}, and must be from 1 to {most}")
    return value


def activation(name: str) -> Activation:
    lacking(name not in _ACTIVATIONS, f"the activation {name!r}")
    return _ACTIVATIONS[name]


def layer_type(settings: Settings, layer: int, default: str, other: str = SLIDING) -> str:
    """`FULL` or the family's `other` type."""
    kinds = settings.get("layer_types")
    require(not kinds or len(kinds) == settings["num_hidden_layers"], "config.json has not one type for each layer")
    kind: str = kinds[layer] if kinds else default
    lacking(kind not in (FULL, other), f"layers of the type {kind!r} in this family")
    return kind


def attention(
    settings: Settings, sliding: bool = False, rope: Rope | None = None, *, partial: bool = False, **more: Any
) -> AttentionSpec:
    """`partial` says whether the family can rotate only part of each head."""
    heads = size(settings, "num_attention_heads")
    kv_heads = size(settings, "num_key_value_heads") if settings.get("num_key_value_heads") else heads
    head_dim = size({"head_dim": settings.get("head_dim") or settings["hidden_size"] // heads}, "head_dim", 1 << 12)
    require(heads % kv_heads == 0, "config.json: the KV heads do not divide the attention heads")
    require(head_dim % 2 == 0, "config.json: rotary attention needs an even head width")
    rope = rope or rope_of(settings)
    frequencies = rope.frequencies(head_dim)
    lacking(2 * len(frequencies) < head_dim and not partial, "rotary on part of each head in this family")
    spec: dict[str, Any] = {
        "scale": float(1 / np.sqrt(np.float32(head_dim))),
        "eps": float(settings["rms_norm_eps"]),
        "amplitude": rope.amplitude,
        "context": rope.stretched_context,
        "window": size(settings, "sliding_window", 1 << 30) if sliding and settings["sliding_window"] else 0,
    }
    return AttentionSpec(heads, kv_heads, head_dim, frequencies=frequencies, **spec | more)
