"""Qwen3.5, dense and MoE: Gated DeltaNet layers, with gated attention in every fourth."""

from dataclasses import replace

from draftwire.errors import require
from draftwire.sources.blocks import Activation, BlockSpec, DeltaNetSpec, ModuleNames, unsupported_if
from draftwire.sources.families import llama, qwen
from draftwire.sources.family import FULL, LINEAR, Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256}
_DEFAULTS |= {"partial_rotary_factor": 0.25, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
_MOE_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
_MOE_DEFAULTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

_DELTANET_MODULES = ModuleNames(
    qkv=("linear_attn.in_proj_qkv", "linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    out="linear_attn.out_proj",
    deltanet="linear_attn",
    deltanet_gate="linear_attn.in_proj_z",
)
_GGUF_TENSORS = qwen.GGUF_TENSORS | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GGUF_MOE_TENSORS = {
    **_GGUF_TENSORS,
    **qwen.GGUF_MOE_TENSORS,
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}


def read_block(config: HfConfig, layer: int, mlp_size_key: str = "intermediate_size") -> BlockSpec:
    activations = {config.activation(key) for key in ("hidden_act", "output_gate_type") if config.get(key)}
    unsupported_if(activations != {Activation.SILU}, "a DeltaNet with any activation but silu")
    unsupported_if(not config.get("attn_output_gate", True), "this family without its attention gate")
    mlp_size = config.size(mlp_size_key)
    default = LINEAR if (layer + 1) % config.get("full_attention_interval", 4) else FULL
    if config.layer_type(layer, default, allowed=LINEAR) == FULL:
        attention = config.attention(partial_rotary=True)
        return BlockSpec(attention, mlp_size, Activation.SILU, norms=qwen.NORMS, gated_queries=True)
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    key_heads, value_heads, key_dim, value_dim, kernel = (config.size(f"linear_{key}", 1 << 10) for key in keys)
    require(value_heads % key_heads == 0, "config.json: the key heads do not divide the value heads")
    tiled = bool(config.get("linear_tiled_value_heads"))
    deltanet = DeltaNetSpec(key_heads, value_heads, key_dim, value_dim, kernel, tiled)
    return BlockSpec(deltanet, mlp_size, Activation.SILU, modules=_DELTANET_MODULES)


def read_moe_block(config: HfConfig, layer: int) -> BlockSpec:
    """Return a block with experts, whose MLP is the shared expert."""
    unsupported_if(not config.get("norm_topk_prob", True), "this family without norm_topk_prob")
    block = read_block(config, layer, "shared_expert_intermediate_size")
    modules = block.modules._replace(
        gate_up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        down="mlp.shared_expert.down_proj",
        mlp_gate="mlp.shared_expert_gate",
    )
    return replace(block, modules=modules, experts=qwen.read_experts(config, config.size("num_experts"), True))


def _read_gguf_mixers(keys: GgufKeys) -> ConfigDict:
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    recurrent = keys.layer_pattern("attention.recurrent_layers", keys.size("full_attention_interval", 4))
    return keys.attention_config(partial_rotary=True) | {
        "layer_types": [LINEAR if flag else FULL for flag in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        # The converter reorders the value heads, and so the output matrix's columns, inside its quantised blocks.
        "linear_tiled_value_heads": value_heads != key_heads,
        "mtp_num_hidden_layers": keys.num_blocks - keys.num_layers,
    }


def read_gguf(keys: GgufKeys) -> ConfigDict:
    return _read_gguf_mixers(keys) | keys.mlp_config()


def read_moe_gguf(keys: GgufKeys) -> ConfigDict:
    shared_expert = {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")}
    return _read_gguf_mixers(keys) | qwen.read_gguf_experts(keys) | shared_expert


_GGUF = GgufArchitecture("qwen35", read_gguf, _GGUF_TENSORS, gated_queries=True)
_MOE_GGUF = GgufArchitecture("qwen35moe", read_moe_gguf, _GGUF_MOE_TENSORS, gated_queries=True)
FAMILIES = [
    Family("qwen3_5_text", _DEFAULTS, read_block, _GGUF, norm_offset=1, nested_in="qwen3_5"),
    Family("qwen3_5_moe_text", _MOE_DEFAULTS, read_moe_block, _MOE_GGUF, norm_offset=1, nested_in="qwen3_5_moe"),
]
