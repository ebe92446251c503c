"""Llama, and Mistral, which adds a sliding window. GGUF stores both as "llama".

Mistral is also the text model of Mistral Small 3.1 and 3.2.
"""

from draftwire.sources.blocks import BlockSpec
from draftwire.sources.family import SLIDING, Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "max_position_embeddings": 2048}
_MISTRAL_DEFAULTS = DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

GGUF_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    return config.dense_block(config.attention())


def read_mistral_block(config: HfConfig, layer: int) -> BlockSpec:
    sliding = config.layer_type(layer, default=SLIDING) == SLIDING
    return config.dense_block(config.attention(sliding))


def read_gguf(keys: GgufKeys) -> ConfigDict:
    mlp_bias = any(name.endswith("ffn_up.bias") for name in keys.tensors)
    return keys.attention_config() | keys.mlp_config() | {"mlp_bias": mlp_bias}


FAMILIES = [
    Family("llama", DEFAULTS, read_block, GgufArchitecture("llama", read_gguf, GGUF_TENSORS, interleaved_rope=True)),
    Family("mistral", _MISTRAL_DEFAULTS, read_mistral_block, nested_in="mistral3"),
    Family("ministral", _MISTRAL_DEFAULTS, read_mistral_block),
]
