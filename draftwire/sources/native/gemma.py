"""The text models of Gemma 2, 3 and 4."""

from dataclasses import replace

from draftwire.errors import require
from draftwire.sources.blocks import AttentionSpec, BlockSpec, ExpertsSpec, Modules, Norms
from draftwire.sources.native.family import (
    FULL,
    SLIDING,
    Family,
    Settings,
    activation,
    attention,
    lacking,
    layer_type,
    size,
)
from draftwire.sources.native.rope import Rope

_SANDWICH = Norms(
    after_mixer="post_attention_layernorm.weight",
    feed_forward="pre_feedforward_layernorm.weight",
    after_feed_forward="post_feedforward_layernorm.weight",
)
_NORMS = _SANDWICH._replace(queries="self_attn.q_norm.weight", keys="self_attn.k_norm.weight")
_ROUTED_NORMS = _NORMS._replace(
    router="router.scale",
    experts="pre_feedforward_layernorm_2.weight",
    after_dense="post_feedforward_layernorm_1.weight",
    after_experts="post_feedforward_layernorm_2.weight",
)
_MODULES = Modules(
    router="router.proj", experts="experts", expert_scales="router.per_expert_scale", scale="layer_scalar"
)
_GEMMA4_ROPES: Settings = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _kind(settings: Settings, layer: int, period: int) -> str:
    return layer_type(settings, layer, SLIDING if (layer + 1) % period else FULL)


def _block(settings: Settings, mixer: AttentionSpec, norms: Norms) -> BlockSpec:
    lacking(settings.get("use_bidirectional_attention") in (True, "all"), "attention that looks ahead")
    return BlockSpec(mixer, size(settings, "intermediate_size"), activation(settings["hidden_activation"]), norms=norms)


def _gemma2(settings: Settings, layer: int) -> BlockSpec:
    scale, cap = size(settings, "query_pre_attn_scalar") ** -0.5, float(settings["attn_logit_softcapping"] or 0)
    mixer = attention(settings, _kind(settings, layer, 2) == SLIDING, scale=scale, soft_cap=cap)
    return _block(settings, mixer, _SANDWICH)


def _gemma3(settings: Settings, layer: int) -> BlockSpec:
    lacking(settings.get("attn_logit_softcapping"), "a soft cap on this family's attention")
    kind = _kind(settings, layer, settings.get("sliding_window_pattern", 6))
    theta = settings.get("rope_theta", 1e6) if kind == FULL else settings.get("rope_local_base_freq", 1e4)
    scaling = (kind == FULL and settings.get("rope_scaling")) or {}
    parameters = (settings.get("rope_parameters") or {}).get(kind) or {"rope_type": "default"}
    rope = Rope({"rope_theta": theta} | parameters | scaling, settings["max_position_embeddings"])
    mixer = attention(settings, kind == SLIDING, rope, scale=size(settings, "query_pre_attn_scalar") ** -0.5)
    return _block(settings, mixer, _NORMS)


def _gemma4(settings: Settings, layer: int) -> BlockSpec:
    layers = settings["num_hidden_layers"]
    kinds = [*(_kind(settings, each, 6) for each in range(layers - 1)), FULL]
    kind, own = kinds[layer], kinds[: max(0, layers - settings["num_kv_shared_layers"])]
    joined = kind == FULL and bool(settings["attention_k_eq_v"])
    if "per_layer_config" in settings:
        overrides = {int(key): value for key, value in (settings["per_layer_config"] or {}).items()}
        settings = {**settings, **overrides.get(layer, {})}
    elif kind == FULL:
        kv_heads = (joined and settings.get("num_global_key_value_heads")) or settings["num_key_value_heads"]
        settings = {**settings, "head_dim": settings.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
    rope = Rope((settings.get("rope_parameters") or _GEMMA4_ROPES)[kind], settings["max_position_embeddings"])
    block = _block(settings, attention(settings, kind == SLIDING, rope, scale=1.0, value_norm=True), _NORMS)
    block = replace(block, modules=_MODULES, keys_as_values=joined)
    if settings.get("enable_moe_block"):
        count, inner = size(settings, "num_experts"), size(settings, "moe_intermediate_size")
        experts = ExpertsSpec(count, size(settings, "top_k_experts", count), inner, block.activation)
        block = replace(block, experts=experts, norms=_ROUTED_NORMS)
    if settings.get("hidden_size_per_layer_input"):
        norms = block.norms._replace(after_layer_input="post_per_layer_input_norm.weight")
        block = replace(block, layer_input=size(settings, "hidden_size_per_layer_input"), norms=norms)
    if layer >= len(own):
        require(kind in own, f"config.json: layer {layer} shares keys and values, but no earlier one is of its type")
        source = max(index for index, each in enumerate(own) if each == kind)
        inner = block.inner * (2 if settings["use_double_wide_mlp"] else 1)
        block = replace(block, keys_from=source, inner=inner, norms=block.norms._replace(keys=""))
    return block


_GEMMA = (
    {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}
    | {"num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
    | {"max_position_embeddings": 131072, "tie_word_embeddings": True, "sliding_window": 4096}
)
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 256}
_GEMMA2 = _GEMMA3 | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA4 = _GEMMA | {"num_hidden_layers": 30, "attention_k_eq_v": False}
_GEMMA4 |= {"num_kv_shared_layers": 0, "use_double_wide_mlp": False}
_FAMILY = Family(_GEMMA2, _gemma2, norm_offset=1, scaled_embeddings=True, logit_cap="final_logit_softcapping")
_FOURTH = _FAMILY._replace(block=_gemma4, norm_offset=0)

FAMILIES = {
    "gemma2": _FAMILY,
    "gemma3_text": _FAMILY._replace(defaults=_GEMMA3, block=_gemma3),
    "gemma4_text": _FOURTH._replace(defaults=_GEMMA4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256}),
    "gemma4_unified_text": _FOURTH._replace(
        defaults=_GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262144}
    ),
}
