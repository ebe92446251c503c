"""Ministral 3: Mistral with YaRN, whose queries grow with their position. GGUF stores Mistral Small 3 like it."""

from draftwire.sources.blocks import BlockSpec
from draftwire.sources.families import llama
from draftwire.sources.family import Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys
from draftwire.sources.rope import rope_parameters

_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "rope_parameters": _ROPE}
_DEFAULTS |= {"num_key_value_heads": 8, "head_dim": 128, "sliding_window": None}


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    rope = HfConfig(rope_parameters(config))
    if not rope.get("llama_4_scaling_beta"):
        return config.dense_block(config.attention(sliding=True))
    growth, period = rope.factor("llama_4_scaling_beta"), rope.size("original_max_position_embeddings", 1 << 30)
    return config.dense_block(config.attention(sliding=True, query_growth=growth, query_growth_period=period))


def read_gguf(keys: GgufKeys) -> ConfigDict:
    config = llama.read_gguf(keys)
    config["rope_parameters"] |= {
        "mscale": 1.0,
        "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier", float, 0.0),
        "llama_4_scaling_beta": keys.get("attention.temperature_scale", float, 0.0),
    }
    return config


_GGUF = GgufArchitecture("mistral3", read_gguf, llama.GGUF_TENSORS, interleaved_rope=True)
FAMILIES = [Family("ministral3", _DEFAULTS, read_block, _GGUF)]
