"""The shape of a dense Llama-family decoder, read from a Hugging Face config. No torch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire.errors import Code, DraftwireError, require

# What transformers assumes for each family when a config leaves the key out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}


@dataclass(frozen=True, eq=False)
class DecoderConfig:
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_context: int
    tied_embeddings: bool
    qk_norm: bool
    windows: tuple[int, ...]  # one for each layer; 0 sees the whole row
    frequencies: NDArray[np.float32]  # [head_dim / 2], radians per position

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "DecoderConfig":
        family = str(stored.get("model_type"))
        known = ", ".join(_FAMILIES)
        require(family in _FAMILIES, f"the model type {family!r} is not one of {known}", Code.UNIMPLEMENTED)
        config = _FAMILIES[family] | stored
        activation = config.get("hidden_act", "silu")
        require(activation == "silu", f"the activation {activation!r} is not silu", Code.UNIMPLEMENTED)
        try:
            heads = int(config["num_attention_heads"])
            head_dim = int(config.get("head_dim") or config["hidden_size"] // heads)
            parsed = cls(
                hidden_size=int(config["hidden_size"]),
                intermediate_size=int(config["intermediate_size"]),
                heads=heads,
                kv_heads=int(config.get("num_key_value_heads") or heads),
                head_dim=head_dim,
                norm_eps=float(config.get("rms_norm_eps", 1e-6)),
                max_context=int(config["max_position_embeddings"]),
                tied_embeddings=bool(config.get("tie_word_embeddings", False)),
                qk_norm=family == "qwen3",
                windows=_windows(family, config),
                frequencies=_frequencies(config, head_dim),
            )
        except KeyError as error:
            raise DraftwireError(f"config.json has no {error}") from None
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise DraftwireError(f"config.json has a value of the wrong kind: {error}") from None
        sizes = (heads, parsed.kv_heads, head_dim, parsed.layers, parsed.max_context)
        require(min(sizes) > 0 and min(parsed.windows) >= 0, "config.json has a size that is not positive")
        require(heads % parsed.kv_heads == 0, "config.json: the KV heads do not divide the attention heads")
        require(head_dim % 2 == 0, "config.json: rotary attention needs an even head width")
        return parsed

    def rotary(self, positions: list[int]) -> NDArray[np.float32]:
        """[positions, 2, head_dim / 2]: cosines and sines of angles rounded to fp32, as in training."""
        angles = (np.array(positions, dtype=np.float32)[:, None] * self.frequencies).astype(np.float64)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def _windows(family: str, config: dict[str, Any]) -> tuple[int, ...]:
    layers = range(config["num_hidden_layers"])
    window = int(config.get("sliding_window") or 0)
    if family == "mistral":
        return tuple(window for _ in layers)
    if family == "llama" or not config.get("use_sliding_window"):
        return tuple(0 for _ in layers)
    if kinds := config.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
    return tuple(window if layer >= config.get("max_window_layers", 28) else 0 for layer in layers)


def _frequencies(config: dict[str, Any], head_dim: int) -> NDArray[np.float32]:
    rope = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    require(rope.get("partial_rotary_factor", 1) == 1, "partial rotary heads are not supported", Code.UNIMPLEMENTED)
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    base = 1 / (float(rope.get("rope_theta", 10000)) ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "linear":
        base = base / rope["factor"]
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * base / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        base = (1 - kept) * base / rope["factor"] + kept * base
    elif kind != "default":
        raise DraftwireError(f"the rope type {kind!r} is not one of default, linear, llama3", Code.UNIMPLEMENTED)
    return base.astype(np.float32)
