"""Gemma 2 and the text model of Gemma 3: sliding and full attention by turns, with a norm after each branch."""

import math

from draftwire.sources.blocks import AttentionSpec, BlockSpec, NormNames, Scales, unsupported_if
from draftwire.sources.families import qwen
from draftwire.sources.family import FULL, SLIDING, Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys
from draftwire.sources.rope import Rope

DEFAULTS: ConfigDict = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256}
DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh"}
DEFAULTS |= {"rms_norm_eps": 1e-6, "max_position_embeddings": 131072, "tie_word_embeddings": True}
_GEMMA3_DEFAULTS = DEFAULTS | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA2_DEFAULTS = _GEMMA3_DEFAULTS | {"max_position_embeddings": 8192}
_GEMMA2_DEFAULTS |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}

_GEMMA2_NORMS = NormNames(
    after_mixer="post_attention_layernorm.weight",
    feed_forward="pre_feedforward_layernorm.weight",
    after_feed_forward="post_feedforward_layernorm.weight",
)
NORMS = _GEMMA2_NORMS._replace(queries="self_attn.q_norm.weight", keys="self_attn.k_norm.weight")
GGUF_TENSORS = qwen.GGUF_TENSORS | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def read_scales(config: HfConfig) -> Scales:
    return Scales(embedding=math.sqrt(config["hidden_size"]), logit_cap=config.soft_cap("final_logit_softcapping"))


def layer_type(config: HfConfig, layer: int, period: int) -> str:
    """Return a layer's type. Unless the config lists them, every `period`-th layer has full attention."""
    return config.layer_type(layer, default=SLIDING if (layer + 1) % period else FULL)


def dense_block(config: HfConfig, attention: AttentionSpec, norms: NormNames = NORMS) -> BlockSpec:
    unsupported_if(config.get("use_bidirectional_attention") in (True, "all"), "bidirectional attention")
    return BlockSpec(attention, config.size("intermediate_size"), config.activation("hidden_activation"), norms=norms)


def read_gemma2_block(config: HfConfig, layer: int) -> BlockSpec:
    attention = config.attention(
        sliding=layer_type(config, layer, period=2) == SLIDING,
        scale=config.size("query_pre_attn_scalar") ** -0.5,
        soft_cap=config.soft_cap("attn_logit_softcapping"),
    )
    return dense_block(config, attention, _GEMMA2_NORMS)


def read_gemma3_block(config: HfConfig, layer: int) -> BlockSpec:
    unsupported_if(config.get("attn_logit_softcapping"), "a soft cap on this family's attention")
    kind = layer_type(config, layer, config.get("sliding_window_pattern", 6))
    theta = config.get("rope_theta", 1e6) if kind == FULL else config.get("rope_local_base_freq", 1e4)
    scaling = (kind == FULL and config.get("rope_scaling")) or {}
    parameters = (config.get("rope_parameters") or {}).get(kind) or {"rope_type": "default"}
    rope = Rope({"rope_theta": theta} | parameters | scaling, config["max_position_embeddings"])
    attention = config.attention(kind == SLIDING, rope, scale=config.size("query_pre_attn_scalar") ** -0.5)
    return dense_block(config, attention)


def read_gguf_windows(keys: GgufKeys, default_period: int = 6, default_window: int = 0) -> ConfigDict:
    """Translate the keys that every Gemma has: the sliding windows and the cap on the logits."""
    window = keys.get("attention.sliding_window", int, default_window)
    sliding = keys.layer_pattern("attention.sliding_window_pattern", default_period)
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": window or None,
        "layer_types": [SLIDING if flag and window else FULL for flag in sliding],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }


def read_gguf_ropes(keys: GgufKeys, full_rope: ConfigDict) -> ConfigDict:
    """Pair the full layers' rope with the sliding layers' own."""
    sliding_rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 1e4)}
    return {"rope_parameters": {FULL: full_rope, SLIDING: sliding_rope}}


def _read_gguf_sizes(keys: GgufKeys, default_theta: float, layers_of_27b: int) -> ConfigDict:
    config = keys.attention_config(default_theta)
    # The file lacks the scale of queries. It is the head's width in every size but the 27B.
    is_27b = keys.num_layers == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"intermediate_size": keys.uniform("feed_forward_length"), "query_pre_attn_scalar": scalar}


def read_gemma2_gguf(keys: GgufKeys) -> ConfigDict:
    names = "attn_logit_softcapping", "final_logit_softcapping"
    soft_caps = {name: keys.get(name, float, _GEMMA2_DEFAULTS[name]) or None for name in names}
    return _read_gguf_sizes(keys, 1e4, layers_of_27b=46) | read_gguf_windows(keys, 2, 4096) | soft_caps


def read_gemma3_gguf(keys: GgufKeys) -> ConfigDict:
    config = _read_gguf_sizes(keys, 1e6, layers_of_27b=62)
    return config | read_gguf_windows(keys) | read_gguf_ropes(keys, config["rope_parameters"])


_GGUF_2 = GgufArchitecture("gemma2", read_gemma2_gguf, GGUF_TENSORS)
_GGUF_3 = GgufArchitecture("gemma3", read_gemma3_gguf, GGUF_TENSORS)
FAMILIES = [
    Family("gemma2", _GEMMA2_DEFAULTS, read_gemma2_block, _GGUF_2, read_scales, norm_offset=1),
    Family("gemma3_text", _GEMMA3_DEFAULTS, read_gemma3_block, _GGUF_3, read_scales, norm_offset=1, nested_in="gemma3"),
]
