"""How a checkpoint's linear layers are joined into the four that a decoder layer runs."""

from typing import NamedTuple

from draftwire.sources.config import DecoderConfig


class Projection(NamedTuple):
    inputs: int
    parts: dict[str, int]  # the checkpoint's modules and their outputs, in the order that they are stacked


def projections(config: DecoderConfig) -> dict[str, Projection]:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    return {
        "qkv": Projection(hidden, {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}),
        "out": Projection(queries, {"self_attn.o_proj": hidden}),
        "up": Projection(hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}),
        "down": Projection(inner, {"mlp.down_proj": hidden}),
    }
