"""Granite MoE: Granite with experts in place of each MLP."""

from dataclasses import replace

from draftwire.sources.blocks import BlockSpec, ModuleNames
from draftwire.sources.families import granite, llama
from draftwire.sources.family import Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

_DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}

_MODULES = ModuleNames(
    router="block_sparse_moe.router.layer",
    experts="block_sparse_moe",
    experts_gate_up="input_linear.weight",
    experts_down="output_linear.weight",
)
_GGUF_TENSORS = llama.GGUF_TENSORS | {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_exps.weight": "block_sparse_moe.gate_proj",  # the converter splits input_linear into these two
    "ffn_up_exps.weight": "block_sparse_moe.up_proj",
    "ffn_gate_up_exps.weight": "block_sparse_moe.input_linear.weight",
    "ffn_down_exps.weight": "block_sparse_moe.output_linear.weight",
}


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    block = granite.read_block(config, layer)
    experts = config.local_experts(block.activation)
    return replace(block, intermediate_size=0, experts=experts, modules=_MODULES)


def read_gguf(keys: GgufKeys) -> ConfigDict:
    return granite.read_gguf(keys) | keys.experts_config()


_GGUF = GgufArchitecture("granitemoe", read_gguf, _GGUF_TENSORS, interleaved_rope=True)
FAMILIES = [Family("granitemoe", _DEFAULTS, read_block, _GGUF, granite.read_scales)]
