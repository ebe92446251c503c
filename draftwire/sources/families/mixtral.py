"""Mixtral: Mistral with experts in place of each MLP. GGUF stores it as "llama"."""

from dataclasses import replace

from draftwire.sources.blocks import BlockSpec, ModuleNames
from draftwire.sources.families import llama
from draftwire.sources.family import Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_DEFAULTS |= {"num_key_value_heads": 8, "sliding_window": None, "num_local_experts": 8, "num_experts_per_tok": 2}

_MODULES = ModuleNames(
    router="block_sparse_moe.gate",
    experts="block_sparse_moe.experts",
    experts_gate="w1",
    experts_up="w3",
    experts_down="w2",
)
_GGUF_TENSORS = llama.GGUF_TENSORS | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps.weight": "block_sparse_moe.experts.w1",
    "ffn_up_exps.weight": "block_sparse_moe.experts.w3",
    "ffn_gate_up_exps.weight": "block_sparse_moe.experts.gate_up_proj",
    "ffn_down_exps.weight": "block_sparse_moe.experts.w2",
}


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    block = config.dense_block(config.attention(sliding=True))
    experts = config.local_experts(block.activation)
    return replace(block, intermediate_size=0, experts=experts, modules=_MODULES)


def read_gguf(keys: GgufKeys) -> ConfigDict:
    return llama.read_gguf(keys) | keys.experts_config()


_GGUF = GgufArchitecture("llama", read_gguf, _GGUF_TENSORS, interleaved_rope=True, selected_by="expert_count")
FAMILIES = [Family("mixtral", _DEFAULTS, read_block, _GGUF)]
