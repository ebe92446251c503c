"""Qwen2, Qwen3 (which norms queries and keys) and Qwen3 MoE."""

from dataclasses import replace

from draftwire.sources.blocks import BlockSpec, ExpertsSpec, NormNames
from draftwire.sources.families import llama
from draftwire.sources.family import FULL, SLIDING, Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
DENSE_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 32, "max_window_layers": 28}
MOE_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 4, "intermediate_size": 6144, "decoder_sparse_step": 1}
MOE_DEFAULTS |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}

NORMS = NormNames(queries="self_attn.q_norm.weight", keys="self_attn.k_norm.weight")
GGUF_TENSORS = llama.GGUF_TENSORS | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
GGUF_MOE_TENSORS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
}


def read_qwen2_block(config: HfConfig, layer: int) -> BlockSpec:
    layer_type = config.layer_type(layer, default=SLIDING if layer >= config["max_window_layers"] else FULL)
    return config.dense_block(config.attention(layer_type == SLIDING and config["use_sliding_window"]))


def qwen2_biased_roles(config: HfConfig) -> set[str]:
    return {"qkv"}


def read_qwen3_block(config: HfConfig, layer: int) -> BlockSpec:
    return replace(read_qwen2_block(config, layer), norms=NORMS)


def read_experts(config: HfConfig, num_experts: int, renormalize: bool) -> ExpertsSpec:
    top_k = config.size("num_experts_per_tok", num_experts)
    return ExpertsSpec(num_experts, top_k, config.size("moe_intermediate_size"), config.activation(), renormalize)


def read_moe_block(config: HfConfig, layer: int) -> BlockSpec:
    block = replace(config.dense_block(config.attention(config["use_sliding_window"])), norms=NORMS)
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    is_dense = layer in (config.get("mlp_only_layers") or ()) or (layer + 1) % config["decoder_sparse_step"]
    if is_dense or not config[key]:
        return block
    return replace(block, intermediate_size=0, experts=read_experts(config, config.size(key), config["norm_topk_prob"]))


def read_gguf(keys: GgufKeys) -> ConfigDict:
    no_windows = {"use_sliding_window": False, "sliding_window": None, "layer_types": [FULL] * keys.num_layers}
    return keys.attention_config() | keys.mlp_config() | no_windows


def read_gguf_experts(keys: GgufKeys) -> ConfigDict:
    expert_size = keys.uniform("expert_feed_forward_length")
    return {
        "hidden_act": "silu",
        "intermediate_size": keys.get("feed_forward_length", int, 0) or expert_size,
        "moe_intermediate_size": expert_size,
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "norm_topk_prob": keys.get("norm_top_k_prob", bool, True),  # only Ollama writes it
    }


def read_moe_gguf(keys: GgufKeys) -> ConfigDict:
    return keys.attention_config() | read_gguf_experts(keys) | {"use_sliding_window": False, "decoder_sparse_step": 1}


_QWEN2_GGUF = GgufArchitecture("qwen2", read_gguf, llama.GGUF_TENSORS)
_QWEN3_GGUF = GgufArchitecture("qwen3", read_gguf, GGUF_TENSORS)
_MOE_GGUF = GgufArchitecture("qwen3moe", read_moe_gguf, GGUF_TENSORS | GGUF_MOE_TENSORS)
FAMILIES = [
    Family("qwen2", DENSE_DEFAULTS, read_qwen2_block, _QWEN2_GGUF, biased_roles=qwen2_biased_roles),
    Family("qwen3", DENSE_DEFAULTS | {"head_dim": 128}, read_qwen3_block, _QWEN3_GGUF),
    Family("qwen3_moe", MOE_DEFAULTS, read_moe_block, _MOE_GGUF),
]
