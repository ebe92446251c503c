"""SmolLM3: Llama, except that every fourth layer has no rotary positions (NoPE)."""

from dataclasses import replace

from draftwire.errors import require
from draftwire.sources.blocks import BlockSpec
from draftwire.sources.families import llama
from draftwire.sources.family import FULL, SLIDING, Family, GgufArchitecture, HfConfig
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

_DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 32768, "num_key_value_heads": 4, "tie_word_embeddings": True}
_DEFAULTS |= {"rope_theta": 2e6, "no_rope_layer_interval": 4, "use_sliding_window": False, "sliding_window": None}


def _has_rope(config: HfConfig, layer: int) -> bool:
    flags = config.get("no_rope_layers")  # despite its name, 1 marks a layer that has rotary positions
    if flags is None:
        return (layer + 1) % config.size("no_rope_layer_interval") != 0
    require(layer < len(flags), "config.json: no_rope_layers has not one entry for each layer")
    return bool(flags[layer])


def read_block(config: HfConfig, layer: int) -> BlockSpec:
    has_rope = _has_rope(config, layer)
    default = SLIDING if config["use_sliding_window"] and not has_rope else FULL
    attention = config.attention(sliding=config.layer_type(layer, default) == SLIDING)
    if not has_rope:  # a rotation by zero leaves queries and keys as they are, to the bit
        attention = replace(attention, frequencies=(0.0,) * len(attention.frequencies), amplitude=1.0)
    return config.dense_block(attention)


def read_gguf(keys: GgufKeys) -> ConfigDict:
    has_rope = keys.layer_pattern("attention.rope_pattern", default_period=4)
    return llama.read_gguf(keys) | {"no_rope_layers": [int(flag) for flag in has_rope]}


_GGUF = GgufArchitecture("smollm3", read_gguf, llama.GGUF_TENSORS, interleaved_rope=True)
FAMILIES = [Family("smollm3", _DEFAULTS, read_block, _GGUF)]
