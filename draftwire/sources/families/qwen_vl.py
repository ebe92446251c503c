"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. On text their multimodal rope is the plain one."""

from draftwire.sources.families import llama, qwen
from draftwire.sources.family import Family, GgufArchitecture
from draftwire.sources.gguf.keys import ConfigDict

_QWEN2_DEFAULTS = qwen.DENSE_DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
_QWEN2_DEFAULTS |= {"num_key_value_heads": 8, "max_window_layers": 80}
_QWEN3_SHARED: ConfigDict = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_QWEN3_DEFAULTS = qwen.DENSE_DEFAULTS | _QWEN3_SHARED | {"head_dim": 128}
_MOE_DEFAULTS = qwen.MOE_DEFAULTS | _QWEN3_SHARED | {"num_key_value_heads": 16, "tie_word_embeddings": True}
_MOE_DEFAULTS |= {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "norm_topk_prob": True}

_QWEN2_GGUF = GgufArchitecture("qwen2vl", qwen.read_gguf, llama.GGUF_TENSORS)
_QWEN3_GGUF = GgufArchitecture("qwen3vl", qwen.read_gguf, qwen.GGUF_TENSORS)
_MOE_GGUF = GgufArchitecture("qwen3vlmoe", qwen.read_moe_gguf, qwen.GGUF_TENSORS | qwen.GGUF_MOE_TENSORS)


def _qwen2_family(name: str, gguf: GgufArchitecture | None) -> Family:
    biases = qwen.qwen2_biased_roles
    return Family(f"{name}_text", _QWEN2_DEFAULTS, qwen.read_qwen2_block, gguf, nested_in=name, biased_roles=biases)


FAMILIES = [
    _qwen2_family("qwen2_vl", _QWEN2_GGUF),
    _qwen2_family("qwen2_5_vl", None),
    Family("qwen3_vl_text", _QWEN3_DEFAULTS, qwen.read_qwen3_block, _QWEN3_GGUF, nested_in="qwen3_vl"),
    Family("qwen3_vl_moe_text", _MOE_DEFAULTS, qwen.read_moe_block, _MOE_GGUF, nested_in="qwen3_vl_moe"),
]
