"""Each GGUF architecture as data: its model type, its config, and its tensors' names in a Hugging Face checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

from draftwire.sources.gguf import settings

# A name stands for a module's weight and bias, unless it is given in full.
OUTSIDE_BLOCKS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
HEAD = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_head": "lm_head",
}
_LLAMA = {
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
_QWEN3 = _LLAMA | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_QWEN3_5 = _QWEN3 | {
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
_GEMMA = _QWEN3 | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_STACKS = {f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")}
_ROUTED = {"ffn_gate_inp": "mlp.gate"} | {stored: f"mlp.{name}" for stored, name in _STACKS.items()}
_SHARED = {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"} | {
    f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")
}
_GEMMA4 = {
    **_GEMMA,
    **_STACKS,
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


@dataclass(frozen=True)
class Architecture:
    model_type: str
    config: Callable[[settings.Settings], settings.Config]
    block: dict[str, str]
    paired_rotary: bool = False  # rows j and j + d/2 of each query and key head are stored as rows 2j and 2j + 1
    norms_plus_one: bool = False
    gated_queries: bool = False  # which doubles the rows of the query matrix


ARCHITECTURES = {
    "llama": Architecture("llama", settings.llama, _LLAMA, paired_rotary=True),
    "qwen2": Architecture("qwen2", settings.qwen, _LLAMA),
    "qwen3": Architecture("qwen3", settings.qwen, _QWEN3),
    "qwen3moe": Architecture("qwen3_moe", settings.qwen3_moe, _QWEN3 | _ROUTED),
    "qwen35": Architecture("qwen3_5_text", settings.qwen3_5, _QWEN3_5, norms_plus_one=True, gated_queries=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", settings.qwen3_5_moe, _QWEN3_5 | _ROUTED | _SHARED, norms_plus_one=True, gated_queries=True
    ),
    "gemma2": Architecture("gemma2", settings.gemma2, _GEMMA, norms_plus_one=True),
    "gemma3": Architecture("gemma3_text", settings.gemma3, _GEMMA, norms_plus_one=True),
    "gemma4": Architecture("gemma4_text", settings.gemma4, _GEMMA4),
}
