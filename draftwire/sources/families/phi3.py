"""Phi-3 and Phi-4: Llama with fused projections and, in some sizes, LongRoPE on part of each head."""

from dataclasses import replace

from draftwire.sources.blocks import BlockSpec, ModuleNames, unsupported_if
from draftwire.sources.families import llama
from draftwire.sources.family import Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys
from draftwire.sources.rope import rope_parameters, rope_type

_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
_DEFAULTS |= {"rms_norm_eps": 1e-5, "sliding_window": None}

_MODULES = ModuleNames(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))
_GGUF_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    rope = rope_parameters(config)
    unsupported_if(rope_type(rope) == "yarn" and "long_factor" in rope, "LongRoPE under the name yarn")
    return replace(config.dense_block(config.attention(sliding=True, partial_rotary=True)), modules=_MODULES)


def read_gguf(keys: GgufKeys) -> ConfigDict:
    config = keys.attention_config(partial_rotary=True) | keys.mlp_config()
    if "rope_factors_long.weight" in keys.tensors:
        width = keys.size("rope.dimension_count")
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "long_factor": keys.rope_divisors(width, "rope_factors_long.weight").tolist(),
            "short_factor": keys.rope_divisors(width, "rope_factors_short.weight").tolist(),
            "attention_factor": keys.number("rope.scaling.attn_factor", 1.0),
        }
    original_context = keys.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = keys.get("attention.sliding_window", int, 0) or None
    return config | {"original_max_position_embeddings": original_context, "sliding_window": window}


FAMILIES = [Family("phi3", _DEFAULTS, read_block, GgufArchitecture("phi3", read_gguf, _GGUF_TENSORS))]
