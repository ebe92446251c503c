"""Reads a GGUF architecture's metadata keys, and translates the common ones into transformers' config keys."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from draftwire.sources.gguf.header import GgufHeader, TensorInfo

T = TypeVar("T")
ConfigDict = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
# These change nothing for text, repeat what the tensors say, or were written by mistake and llama.cpp ignores them.
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "use_parallel_residual"),
    *("rope.dimension_sections", "rope.mrope_section", "n_deepstack_layers"),
)
_MAX_BLOCKS = 1024


class GgufKeys:
    """The keys under an architecture's prefix. It records which were read, so that none is ignored in silence."""

    def __init__(self, header: GgufHeader, tensors: Mapping[str, TensorInfo], architecture: str) -> None:
        self.header = header
        self.tensors = tensors
        self._prefix = f"{architecture}."
        self._read = set(_HARMLESS)
        self.tensors_in_config: set[str] = set()
        self.num_blocks = self.size("block_count")  # the model's layers, then those of its MTP head
        self.num_layers = self.num_blocks - self.get("nextn_predict_layers", int, 0)
        if not 0 < self.num_layers <= self.num_blocks <= _MAX_BLOCKS:
            header.refuse(f"is damaged: it claims {self.num_layers} layers in {self.num_blocks} blocks")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self.header.metadata

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._read.add(key)
        return self.header.get(self._prefix + key, kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        """Return a positive whole number."""
        return int(self._positive(key, self.get(key, int, default)))

    def number(self, key: str, default: float | None = None) -> float:
        """Return a positive number."""
        return self._positive(key, self.get(key, float, default))

    def _positive(self, key: str, value: float) -> float:
        if not 0 < value < 1 << 31:
            self.header.refuse(f"is damaged: its {self._prefix}{key} is {value}")
        return value

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """Return a value for each layer. The file may store it once, or once for each block."""
        values = self.header.metadata.get(self._prefix + key)
        if not isinstance(values, np.ndarray):
            return [self.get(key, int, default)] * self.num_layers
        self._read.add(key)
        if values.dtype.kind == "f" or not self.num_layers <= len(values) <= self.num_blocks:
            self.header.refuse(f"is damaged: its {self._prefix}{key} is not one whole number for each block")
        return [int(value) for value in values[: self.num_layers]]

    def layer_pattern(self, key: str, default_period: int) -> list[bool]:
        """Return a flag for each layer. The file stores the flags, or a period n that clears every n-th flag."""
        if isinstance(self.header.metadata.get(self._prefix + key), np.ndarray):
            return [bool(flag) for flag in self.per_layer(key)]
        period = self.size(key, default_period)
        return [(layer + 1) % period > 0 for layer in range(self.num_layers)]

    def only_value(self, key: str, values: list[int]) -> int:
        """Return the one value that these layers share, and refuse the file if they differ."""
        if len(set(values)) != 1:
            self.header.refuse_unsupported(f"varies {self._prefix}{key} between layers")
        return int(self._positive(key, values[0]))

    def uniform(self, key: str, default: int | None = None) -> int:
        """Return a value that all layers must share."""
        return self.only_value(key, self.per_layer(key, default))

    def expect(self, key: str, value: int) -> None:
        """Refuse the file if it sets this key to another value."""
        if (found := self.get(key, int, value)) != value:
            self.header.refuse_unsupported(f"sets {self._prefix}{key} to {found}")

    def refuse_unread(self) -> None:
        """Refuse the file if it has a key that nothing read, unless its value is 0, which turns a feature off."""
        self.expect("attention.causal", True)
        for key, value in self.header.metadata.items():
            unread = key.startswith((self._prefix, "prism.")) and key.removeprefix(self._prefix) not in self._read
            if unread and not (isinstance(value, int | float) and value == 0):
                self.header.refuse_unsupported(f"has the setting {key[:80]!r}")

    def rope_divisors(self, head_dim: int, name: str = ROPE_DIVISORS) -> NDArray[np.float32]:
        """Read a tensor that holds a divisor for each rotary frequency."""
        self.tensors_in_config.add(name)
        if (info := self.tensors.get(name)) is None:
            self.header.refuse(f"has no tensor {name}")
        fits = (info.format, info.shape) == (GGMLQuantizationType.F32, (head_dim // 2,)) and head_dim <= 1 << 16
        values = np.fromfile(info.path, np.float32, head_dim // 2 if fits else 0, offset=info.offset)
        if not (fits and ((values > 0) & (values < math.inf)).all()):
            self.header.refuse(f"is damaged: {name} is not a positive number for each rotary pair")
        return values

    def base_config(self) -> ConfigDict:
        """Translate the keys that every architecture has and that never vary by layer."""
        hidden_size = self.size("embedding_length")
        heads = self.uniform("attention.head_count")
        head_dim = self.size("attention.key_length", hidden_size // heads)
        self.expect("attention.value_length", head_dim)
        return {
            "hidden_size": hidden_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": heads,
            "head_dim": head_dim,
            "max_position_embeddings": self.size("context_length"),
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
            "attention_bias": any(name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in self.tensors),
        }

    def attention_config(self, default_theta: float = 10000.0, partial_rotary: bool = False) -> ConfigDict:
        """Translate the base keys, the KV heads and the rope."""
        config = self.base_config()
        head_dim = config["head_dim"]
        rope = self._rope_parameters(head_dim, default_theta)
        if partial_rotary:
            rope["partial_rotary_factor"] = self.size("rope.dimension_count") / head_dim
        else:
            self.expect("rope.dimension_count", head_dim)
        kv_heads = self.uniform("attention.head_count_kv", config["num_attention_heads"])
        return config | {"num_key_value_heads": kv_heads, "rope_parameters": rope}

    def mlp_config(self) -> ConfigDict:
        """Translate the keys of a SwiGLU MLP."""
        return {"hidden_act": "silu", "intermediate_size": self.uniform("feed_forward_length")}

    def experts_config(self) -> ConfigDict:
        return {"num_local_experts": self.size("expert_count"), "num_experts_per_tok": self.size("expert_used_count")}

    def _rope_parameters(self, head_dim: int, default_theta: float) -> ConfigDict:
        rope: ConfigDict = {"rope_type": "default", "rope_theta": self.number("rope.freq_base", default_theta)}
        factor = self.get("rope.scaling.factor", float, self.get("rope.scale_linear", float, 0.0))
        original = self.get("rope.scaling.original_context_length", int, 0)
        kind = self.get("rope.scaling.type", str, "linear")
        if kind not in ("none", "linear", "yarn") or not 0 <= factor < math.inf:
            self.header.refuse_unsupported(f"scales its rope by {kind[:40]!r} {factor}")
        scaled = kind != "none" and factor not in (0, 1)
        if ROPE_DIVISORS in self.tensors:  # this is how GGUF stores Llama 3's scaling
            if scaled:
                self.header.refuse_unsupported("scales its rope in two ways at once")
            rope["rope_divisors"] = self.rope_divisors(head_dim).tolist()
        if scaled:
            rope |= {"rope_type": kind, "factor": factor}
        if scaled and kind == "yarn":
            rope["original_max_position_embeddings"] = original if original > 0 else self.size("context_length")
            rope["truncate"] = self.get("rope.scaling.yarn_truncate", bool, True)
            rope |= self._yarn_parameters()
        return rope

    def _yarn_parameters(self) -> ConfigDict:
        names = (name for name in ("beta_fast", "beta_slow") if f"rope.scaling.yarn_{name}" in self)
        found = {name: self.number(f"rope.scaling.yarn_{name}") for name in names}
        if "rope.scaling.yarn_attn_factor" in self:
            # The converter writes either of two config keys here. The whole amplitude is above 1, and a factor on
            # YaRN's own amplitude is not.
            value = self.number("rope.scaling.yarn_attn_factor")
            found["attention_factor" if value > 1 else "attn_factor"] = value
        if (extrapolation := self.get("rope.scaling.yarn_ext_factor", float, -1.0)) >= 0:
            found["extrapolation_factor"] = extrapolation
        return found
