"""Llama and Mistral."""

from draftwire.sources.blocks import BlockSpec
from draftwire.sources.native.family import SLIDING, Family, Settings, activation, attention, layer_type, size

DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_MISTRAL = DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def dense(settings: Settings, sliding: bool) -> BlockSpec:
    inner = size(settings, "intermediate_size")
    return BlockSpec(attention(settings, sliding), inner, activation(settings["hidden_act"]))


def _mistral(settings: Settings, layer: int) -> BlockSpec:
    return dense(settings, layer_type(settings, layer, SLIDING) == SLIDING)


FAMILIES = {
    "llama": Family(DEFAULTS | {"max_position_embeddings": 2048}, lambda settings, _: dense(settings, False)),
    "mistral": Family(_MISTRAL, _mistral),
    "ministral": Family(_MISTRAL, _mistral),
}
