"""The text model of Gemma 4: Gemma 3 with shared KV caches, per-layer embeddings and, in some sizes, experts."""

from dataclasses import replace

from draftwire.errors import require
from draftwire.sources.blocks import BlockSpec, ExpertsSpec, ModuleNames, PerLayerInputSpec
from draftwire.sources.families import gemma
from draftwire.sources.family import FULL, SLIDING, Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys
from draftwire.sources.rope import Rope

_BASE_DEFAULTS = gemma.DEFAULTS | {"num_hidden_layers": 30, "attention_k_eq_v": False}
_BASE_DEFAULTS |= {"num_kv_shared_layers": 0, "use_double_wide_mlp": False}
_DEFAULTS = _BASE_DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED_DEFAULTS = _BASE_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144}
_DEFAULT_ROPES: ConfigDict = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}

_MOE_NORMS = gemma.NORMS._replace(
    router="router.scale",
    experts="pre_feedforward_layernorm_2.weight",
    after_mlp="post_feedforward_layernorm_1.weight",
    after_experts="post_feedforward_layernorm_2.weight",
)
_MODULES = ModuleNames(
    router="router.proj", experts="experts", expert_scales="router.per_expert_scale", output_scale="layer_scalar"
)
_KEYS_AS_VALUES = _MODULES._replace(qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"))
_GGUF_MODEL_TENSORS = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GGUF_TENSORS = gemma.GGUF_TENSORS | {
    **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    num_layers = config["num_hidden_layers"]
    layer_types = [*(gemma.layer_type(config, index, period=6) for index in range(num_layers - 1)), FULL]
    types_with_own_kv = layer_types[: max(0, num_layers - config["num_kv_shared_layers"])]
    kind = layer_types[layer]
    keys_as_values = kind == FULL and bool(config["attention_k_eq_v"])
    if "per_layer_config" in config:
        overrides = {int(key): value for key, value in (config["per_layer_config"] or {}).items()}
        config = HfConfig(config | overrides.get(layer, {}))
    elif kind == FULL:
        kv_heads = (keys_as_values and config.get("num_global_key_value_heads")) or config["num_key_value_heads"]
        config = HfConfig(config, head_dim=config.get("global_head_dim", 512), num_key_value_heads=kv_heads)
    rope = Rope((config.get("rope_parameters") or _DEFAULT_ROPES)[kind], config["max_position_embeddings"])
    block = gemma.dense_block(config, config.attention(kind == SLIDING, rope, scale=1.0, value_norm=True))
    block = replace(block, modules=_KEYS_AS_VALUES if keys_as_values else _MODULES)
    if config.get("enable_moe_block"):
        num_experts = config.size("num_experts")
        top_k = config.size("top_k_experts", num_experts)
        experts = ExpertsSpec(num_experts, top_k, config.size("moe_intermediate_size"), block.activation)
        block = replace(block, experts=experts, norms=_MOE_NORMS)
    if config.get("hidden_size_per_layer_input"):
        per_layer_input = PerLayerInputSpec(
            size=config.size("hidden_size_per_layer_input"),
            embeddings="embed_tokens_per_layer",
            input_projection="per_layer_model_projection",
            input_norm="per_layer_projection_norm",
            gate="per_layer_input_gate",
            out="per_layer_projection",
        )
        norms = block.norms._replace(after_per_layer_input="post_per_layer_input_norm.weight")
        block = replace(block, per_layer_input=per_layer_input, norms=norms)
    if layer < len(types_with_own_kv):
        return block
    sources = [index for index, source_type in enumerate(types_with_own_kv) if source_type == kind]
    require(sources, f"config.json: layer {layer} shares keys and values, but no earlier one is of its type")
    mlp_size = block.intermediate_size * (2 if config["use_double_wide_mlp"] else 1)
    return replace(block, kv_source_layer=sources[-1], intermediate_size=mlp_size, norms=block.norms._replace(keys=""))


def _read_gguf_full_rope(keys: GgufKeys, head_dim: int) -> ConfigDict:
    divisors = keys.rope_divisors(head_dim)  # 1 for the leading pairs, which rotate, and 1e30 for the rest
    num_rotating = int((divisors == 1).sum())
    if (divisors[num_rotating:] < 1e20).any():
        keys.header.refuse_unsupported("has a rope that is not proportional")
    theta = keys.number("rope.freq_base", 1e6)
    return {"rope_type": "proportional", "partial_rotary_factor": 2 * num_rotating / head_dim, "rope_theta": theta}


def read_gguf(keys: GgufKeys) -> ConfigDict:
    config = keys.base_config()
    full_head_dim, sliding_head_dim = config["head_dim"], keys.size("attention.key_length_swa")
    keys.expect("attention.value_length_swa", sliding_head_dim)
    keys.expect("rope.dimension_count", full_head_dim)
    keys.expect("rope.dimension_count_swa", sliding_head_dim)
    config |= gemma.read_gguf_windows(keys) | gemma.read_gguf_ropes(keys, _read_gguf_full_rope(keys, full_head_dim))
    kv_heads = list(zip(config["layer_types"], keys.per_layer("attention.head_count_kv"), strict=True))
    for name, wanted in (("num_key_value_heads", SLIDING), ("num_global_key_value_heads", FULL)):
        config[name] = keys.only_value("attention.head_count_kv", [heads for kind, heads in kv_heads if kind == wanted])
    num_shared = keys.get("attention.shared_kv_layers", int, 0)
    mlp_sizes = keys.per_layer("feed_forward_length")
    double_wide = mlp_sizes[-1] == 2 * mlp_sizes[0]  # in the layers that share a KV cache
    if double_wide:
        mlp_sizes = [size if at < keys.num_layers - num_shared else size // 2 for at, size in enumerate(mlp_sizes)]
    per_layer_table = keys.tensors.get("per_layer_token_embd.weight")
    config |= {
        "head_dim": sliding_head_dim,
        "global_head_dim": full_head_dim,
        "attention_k_eq_v": any(name.replace("attn_k.", "attn_v.") not in keys.tensors for name in keys.tensors),
        "num_kv_shared_layers": num_shared,
        "intermediate_size": keys.only_value("feed_forward_length", mlp_sizes),
        "use_double_wide_mlp": double_wide,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": per_layer_table.shape[0] if per_layer_table else 0,
        "enable_moe_block": any(".ffn_gate_inp." in name for name in keys.tensors),
    }
    expert_keys = {
        "num_experts": "expert_count",
        "top_k_experts": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    return config | {name: keys.uniform(key) for name, key in expert_keys.items() if any(keys.per_layer(key, 0))}


_GGUF = GgufArchitecture("gemma4", read_gguf, _GGUF_TENSORS, _GGUF_MODEL_TENSORS)
FAMILIES = [
    Family("gemma4_text", _DEFAULTS, read_block, _GGUF, gemma.read_scales, nested_in="gemma4"),
    Family("gemma4_unified_text", _UNIFIED_DEFAULTS, read_block, None, gemma.read_scales, nested_in="gemma4_unified"),
]
