"""Qwen2, Qwen3 and the Qwen3.5 hybrids, dense and with experts."""

from dataclasses import replace

from draftwire.errors import require
from draftwire.sources.blocks import Activation, BlockSpec, DeltaNetSpec, ExpertsSpec, Modules, Norms
from draftwire.sources.native import llama
from draftwire.sources.native.family import (
    FULL,
    LINEAR,
    SLIDING,
    Family,
    Settings,
    activation,
    attention,
    lacking,
    layer_type,
    size,
)

_NORMS = Norms(queries="self_attn.q_norm.weight", keys="self_attn.k_norm.weight")


def _qwen2(settings: Settings, layer: int) -> BlockSpec:
    kind = layer_type(settings, layer, SLIDING if layer >= settings["max_window_layers"] else FULL)
    return llama.dense(settings, kind == SLIDING and settings["use_sliding_window"])


def _qwen3(settings: Settings, layer: int) -> BlockSpec:
    return replace(_qwen2(settings, layer), norms=_NORMS)


def _experts(settings: Settings, count: int, normalised: bool) -> ExpertsSpec:
    top_k, inner = size(settings, "num_experts_per_tok", count), size(settings, "moe_intermediate_size")
    return ExpertsSpec(count, top_k, inner, activation(settings["hidden_act"]), normalised)


def _qwen3_moe(settings: Settings, layer: int) -> BlockSpec:
    block = replace(llama.dense(settings, settings["use_sliding_window"]), norms=_NORMS)
    key = "num_local_experts" if "num_local_experts" in settings else "num_experts"
    skipped = layer in (settings.get("mlp_only_layers") or ()) or (layer + 1) % settings["decoder_sparse_step"]
    if skipped or not settings[key]:
        return block
    return replace(block, inner=0, experts=_experts(settings, size(settings, key), settings["norm_topk_prob"]))


def _hybrid(settings: Settings, layer: int, inner: str = "intermediate_size") -> BlockSpec:
    silu = activation(settings["hidden_act"])
    gates = silu, activation(settings.get("output_gate_type") or "silu")
    lacking(set(gates) != {Activation.SILU}, "a DeltaNet with any activation but silu")
    lacking(not settings.get("attn_output_gate", True), "this family without its attention gate")
    usual = LINEAR if (layer + 1) % settings.get("full_attention_interval", 4) else FULL
    if layer_type(settings, layer, usual, LINEAR) == FULL:
        return BlockSpec(attention(settings, partial=True), size(settings, inner), silu, norms=_NORMS, output_gate=True)
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    key_heads, value_heads, key_dim, value_dim, kernel = (size(settings, f"linear_{key}", 1 << 10) for key in keys)
    mixer = DeltaNetSpec(
        key_heads, value_heads, key_dim, value_dim, kernel, bool(settings.get("linear_tiled_value_heads"))
    )
    require(mixer.value_heads % mixer.key_heads == 0, "config.json: the key heads do not divide the value heads")
    return BlockSpec(mixer, size(settings, inner), silu)


def _hybrid_moe(settings: Settings, layer: int) -> BlockSpec:
    lacking(not settings.get("norm_topk_prob", True), "this family without norm_topk_prob")
    return replace(
        _hybrid(settings, layer, "shared_expert_intermediate_size"),
        experts=_experts(settings, size(settings, "num_experts"), True),
        modules=Modules(dense="mlp.shared_expert", dense_gate="mlp.shared_expert_gate"),
    )


_QWEN = llama.DEFAULTS | {"max_position_embeddings": 32768}
_WINDOWS = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN2 = _QWEN | _WINDOWS | {"num_key_value_heads": 32, "max_window_layers": 28}
_ROUTED = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
_QWEN3_MOE = {"num_key_value_heads": 4, "intermediate_size": 6144, "decoder_sparse_step": 1}
_HYBRID = (
    _QWEN
    | {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
)
_HYBRID_ROUTED = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_HYBRID_MOE = {"num_key_value_heads": 2, "shared_expert_intermediate_size": 512}

FAMILIES = {
    "qwen2": Family(_QWEN2, _qwen2),
    "qwen3": Family(_QWEN2 | {"head_dim": 128}, _qwen3),
    "qwen3_moe": Family(_QWEN | _WINDOWS | _ROUTED | _QWEN3_MOE, _qwen3_moe),
    "qwen3_5_text": Family(_HYBRID, _hybrid, norm_offset=1),
    "qwen3_5_moe_text": Family(_HYBRID | _HYBRID_ROUTED | _HYBRID_MOE, _hybrid_moe, norm_offset=1),
}
