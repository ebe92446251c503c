"""Granite: Llama with constants that scale the embeddings, attention scores, residual branches and logits."""

from draftwire.sources.blocks import BlockSpec, Scales
from draftwire.sources.families import llama
from draftwire.sources.family import Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

DEFAULTS = llama.DEFAULTS | {"embedding_multiplier": 1.0, "attention_multiplier": 1.0}
DEFAULTS |= {"residual_multiplier": 1.0, "logits_scaling": 1.0}


def read_scales(config: HfConfig) -> Scales:
    return Scales(
        embedding=config.factor("embedding_multiplier"),
        residual=config.factor("residual_multiplier"),
        logit_divisor=config.factor("logits_scaling"),
    )


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    return config.dense_block(config.attention(scale=config.factor("attention_multiplier")))


def read_gguf(keys: GgufKeys) -> ConfigDict:
    keys.expect("rope.scaling.finetuned", True)  # for Granite alone, false means that there are no rotary positions
    config = llama.read_gguf(keys)
    return config | {  # llama.cpp reads a scale of 0 as no scale
        "attention_multiplier": keys.get("attention.scale", float, 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": keys.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": keys.number("logit_scale"),
    }


_GGUF = GgufArchitecture("granite", read_gguf, llama.GGUF_TENSORS, interleaved_rope=True)
FAMILIES = [Family("granite", DEFAULTS, read_block, _GGUF, read_scales)]
