"""gpt-oss: sliding and full attention by turns, with attention sinks, and experts that have biases."""

from draftwire.sources.blocks import Activation, BlockSpec, ModuleNames, unsupported_if
from draftwire.sources.families import llama
from draftwire.sources.family import FULL, SLIDING, Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 131072, "rope_theta": 150000.0, "rope_parameters": _ROPE}
_DEFAULTS |= {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "attention_bias": True}
_DEFAULTS |= {"rms_norm_eps": 1e-5, "num_local_experts": 128, "num_experts_per_tok": 4}
_DEFAULTS |= {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}

_MODULES = ModuleNames(sinks="self_attn.sinks", router="mlp.router")
_GGUF_TENSORS = llama.GGUF_TENSORS | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in ("gate", "up", "gate_up", "down")},
}


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    unsupported_if((config["swiglu_alpha"], config["swiglu_limit"]) != (1.702, 7), "other constants in this SwiGLU")
    attention = config.attention(sliding=config.layer_type(layer, FULL if layer % 2 else SLIDING) == SLIDING)
    activation = Activation.CLAMPED_SWIGLU
    experts = config.local_experts(activation, has_biases=True)
    modules = _MODULES._replace(experts_interleaved=not config.get("gguf"))  # the converter takes them apart
    return BlockSpec(attention, 0, activation, experts, modules=modules)


def biased_roles(config: HfConfig) -> set[str]:
    return {"qkv", "out", "router"} if config["attention_bias"] else {"router"}


def read_gguf(keys: GgufKeys) -> ConfigDict:
    config = keys.attention_config(default_theta=150000.0) | keys.experts_config()
    # Files from before the converter wrote this key are of the published models, which do not truncate.
    config["rope_parameters"]["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, False)
    sliding = keys.layer_pattern("attention.sliding_window_pattern", default_period=2)
    return config | {
        "intermediate_size": keys.uniform("expert_feed_forward_length", keys.size("feed_forward_length")),
        "sliding_window": keys.size("attention.sliding_window"),
        "layer_types": [SLIDING if flag else FULL for flag in sliding],
    }


_GGUF = GgufArchitecture("gpt-oss", read_gguf, _GGUF_TENSORS, may_tie=False)
FAMILIES = [Family("gpt_oss", _DEFAULTS, read_block, _GGUF, biased_roles=biased_roles)]
