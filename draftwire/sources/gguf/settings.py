"""Reads an architecture's metadata into the config that transformers would have for it."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from draftwire.errors import Code
from draftwire.sources.gguf.header import Extent, Header

T = TypeVar("T")
Config = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
# These change nothing for text, repeat what the tensors say, or were written by mistake and llama.cpp ignores them.
_HARMLESS = "vocab_size tensor_data_layout rope.dimension_sections rope.scaling.finetuned use_parallel_residual"
_YARN = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


class Settings:
    """The keys under an architecture's name. It notes which were read, since the others would be ignored."""

    def __init__(self, header: Header, tensors: Mapping[str, Extent], architecture: str) -> None:
        self.header, self.tensors, self._prefix = header, tensors, f"{architecture}."
        self._read = set(_HARMLESS.split())
        self.blocks = self.size("block_count")
        self.layers = self.blocks - self.get("nextn_predict_layers", int, 0)
        if not 0 < self.layers <= self.blocks <= len(tensors) + 1:
            header.refuse(f"has {len(tensors)} tensors, which cannot make its {self.blocks} blocks")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self.header.metadata

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._read.add(key)
        return self.header.get(self._prefix + key, kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, self.get(key, int, default)))

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, self.get(key, float, default))

    def _positive(self, key: str, value: float) -> float:
        if not 0 < value < 1 << 31:
            self.header.refuse(f"is damaged: its {self._prefix}{key} is {value}")
        return value

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A value that may be stored once, or once for each block."""
        values = self.header.metadata.get(self._prefix + key)
        if not isinstance(values, np.ndarray):
            return [self.get(key, int, default)] * self.layers
        self._read.add(key)
        if values.dtype.kind == "f" or not self.layers <= len(values) <= self.blocks:
            self.header.refuse(f"is damaged: its {self._prefix}{key} is not one whole number for each block")
        return [int(value) for value in values[: self.layers]]

    def all_but_every(self, key: str, period: int) -> list[bool]:
        """A flag for each layer: as stored, or set on all but each `period`-th."""
        if isinstance(self.header.metadata.get(self._prefix + key), np.ndarray):
            return [bool(flag) for flag in self.by_layer(key)]
        period = self.size(key, period)
        return [(layer + 1) % period > 0 for layer in range(self.layers)]

    def same(self, key: str, values: list[int]) -> int:
        if len(set(values)) != 1:
            self.header.refuse(f"varies {self._prefix}{key} in a way that is not supported", Code.UNIMPLEMENTED)
        return int(self._positive(key, values[0]))

    def uniform(self, key: str, default: int | None = None) -> int:
        return self.same(key, self.by_layer(key, default))

    def expect(self, key: str, value: int) -> None:
        if (found := self.get(key, int, value)) != value:
            self.header.refuse(f"sets {self._prefix}{key} to {found}, which is not supported", Code.UNIMPLEMENTED)

    def refuse_unread(self) -> None:
        self.expect("attention.causal", True)
        for key, value in self.header.metadata.items():
            unread = key.startswith((self._prefix, "prism.")) and key.removeprefix(self._prefix) not in self._read
            if unread and not (isinstance(value, int | float) and value == 0):  # zero turns a feature off
                self.header.refuse(f"has the setting {key[:80]!r}, which is not supported", Code.UNIMPLEMENTED)

    def divisors(self, head_dim: int) -> NDArray[np.float32]:
        if (extent := self.tensors.get(ROPE_DIVISORS)) is None:
            self.header.refuse(f"has no tensor {ROPE_DIVISORS}")
        fits = (extent.format, extent.shape) == (GGMLQuantizationType.F32, (head_dim // 2,)) and head_dim <= 1 << 16
        values = np.fromfile(extent.path, np.float32, head_dim // 2 if fits else 0, offset=extent.offset)
        if not (fits and ((values > 0) & (values < math.inf)).all()):
            self.header.refuse(f"is damaged: {ROPE_DIVISORS} is not a positive number for each rotary pair")
        return values


def _decoder(settings: Settings) -> Config:
    """What every family has, but for the sizes that some vary by layer."""
    hidden, heads = settings.size("embedding_length"), settings.uniform("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden // heads)
    settings.expect("attention.value_length", head_dim)
    return {
        "hidden_size": hidden,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": any(name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in settings.tensors),
    }


def _rope(settings: Settings, head_dim: int, theta: float = 10000.0) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", theta)}
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0.0))
    original = settings.get("rope.scaling.original_context_length", int, 0)
    kind = settings.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn") or not 0 <= factor < math.inf:
        settings.header.refuse(f"scales its rope by {kind[:40]!r} {factor}, which is not supported", Code.UNIMPLEMENTED)
    scaled = kind != "none" and factor not in (0, 1)
    if ROPE_DIVISORS in settings.tensors:
        if scaled:
            settings.header.refuse("scales its rope in two ways at once, which is not supported", Code.UNIMPLEMENTED)
        rope["rope_divisors"] = settings.divisors(head_dim).tolist()  # all that is left of Llama 3's scaling
    if scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if scaled and kind == "yarn":
        rope["original_max_position_embeddings"] = original if original > 0 else settings.size("context_length")
        rope["truncate"] = settings.get("rope.scaling.yarn_truncate", bool, True)
        for key, name in _YARN.items():
            if f"rope.scaling.{key}" in settings:
                rope[name] = settings.number(f"rope.scaling.{key}")
    return rope


def _attention(settings: Settings, theta: float = 10000.0, partial: bool = False) -> Config:
    config = _decoder(settings)
    rope = _rope(settings, head_dim := config["head_dim"], theta)
    if partial:
        rope["partial_rotary_factor"] = settings.size("rope.dimension_count") / head_dim
    else:
        settings.expect("rope.dimension_count", head_dim)
    kv_heads = settings.uniform("attention.head_count_kv", config["num_attention_heads"])
    return config | {"num_key_value_heads": kv_heads, "rope_parameters": rope}


def _dense(settings: Settings) -> Config:
    return {"hidden_act": "silu", "intermediate_size": settings.uniform("feed_forward_length")}


def _routed(settings: Settings) -> Config:
    inner = settings.uniform("expert_feed_forward_length")
    return {
        "hidden_act": "silu",
        "intermediate_size": settings.get("feed_forward_length", int, 0) or inner,
        "moe_intermediate_size": inner,
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "norm_topk_prob": True,  # the file does not say, and llama.cpp always does it
    }


def llama(settings: Settings) -> Config:
    biased = any(name.endswith("ffn_up.bias") for name in settings.tensors)
    return _attention(settings) | _dense(settings) | {"mlp_bias": biased}


def qwen(settings: Settings) -> Config:
    windows = {"use_sliding_window": False, "sliding_window": None, "layer_types": ["full_attention"] * settings.layers}
    return _attention(settings) | _dense(settings) | windows


def qwen3_moe(settings: Settings) -> Config:
    return _attention(settings) | _routed(settings) | {"use_sliding_window": False, "decoder_sparse_step": 1}


def _hybrid(settings: Settings) -> Config:
    key_heads, value_heads = settings.size("ssm.group_count"), settings.size("ssm.time_step_rank")
    recurrent = settings.all_but_every("attention.recurrent_layers", settings.size("full_attention_interval", 4))
    return _attention(settings, partial=True) | {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        # The converter reorders the value heads, and so the output matrix's columns, inside its quantised blocks.
        "linear_tiled_value_heads": value_heads != key_heads,
        "mtp_num_hidden_layers": settings.blocks - settings.layers,
    }


def qwen3_5(settings: Settings) -> Config:
    return _hybrid(settings) | _dense(settings)


def qwen3_5_moe(settings: Settings) -> Config:
    shared = settings.size("expert_shared_feed_forward_length")
    return _hybrid(settings) | _routed(settings) | {"shared_expert_intermediate_size": shared}


def _gemma(settings: Settings, period: int = 6, window: int = 0) -> Config:
    window = settings.get("attention.sliding_window", int, window)
    sliding = settings.all_but_every("attention.sliding_window_pattern", period)
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if flag and window else "full_attention" for flag in sliding],
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 0.0) or None,
    }


def _two_ropes(settings: Settings, full: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 1e4)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def _early_gemma(settings: Settings, theta: float, layers_of_27b: int) -> Config:
    config = _attention(settings, theta)
    # The file lacks the scale of queries. It is the head's width in every size but the 27B.
    wide = settings.layers == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if wide else config["head_dim"]
    return config | {"intermediate_size": settings.uniform("feed_forward_length"), "query_pre_attn_scalar": scalar}


def gemma2(settings: Settings) -> Config:
    cap = {"attn_logit_softcapping": settings.get("attn_logit_softcapping", float, 50.0) or None}
    return _early_gemma(settings, 1e4, 46) | _gemma(settings, 2, 4096) | cap


def gemma3(settings: Settings) -> Config:
    config = _early_gemma(settings, 1e6, 62)
    return config | _gemma(settings) | _two_ropes(settings, config["rope_parameters"])


def gemma4(settings: Settings) -> Config:
    config = _decoder(settings)
    full_dim, local_dim = config["head_dim"], settings.size("attention.key_length_swa")
    settings.expect("attention.value_length_swa", local_dim)
    settings.expect("rope.dimension_count", full_dim)
    settings.expect("rope.dimension_count_swa", local_dim)
    divisors = settings.divisors(full_dim)  # 1 for the leading pairs, which turn, and 1e30 for the rest
    turning = int((divisors == 1).sum())
    if (divisors[turning:] < 1e20).any():
        settings.header.refuse("has a rope that is not proportional, which is not supported", Code.UNIMPLEMENTED)
    rope = {"rope_type": "proportional", "partial_rotary_factor": 2 * turning / full_dim}
    config |= _gemma(settings) | _two_ropes(settings, rope | {"rope_theta": settings.number("rope.freq_base", 1e6)})
    full = [layer for layer, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    shared = settings.get("attention.shared_kv_layers", int, 0)
    kv_heads, inner = settings.by_layer("attention.head_count_kv"), settings.by_layer("feed_forward_length")
    doubled = inner[-1] == 2 * inner[0]  # in the layers that share KV
    single = [size // 2 if doubled and at >= settings.layers - shared else size for at, size in enumerate(inner)]
    local_heads = [heads for layer, heads in enumerate(kv_heads) if layer not in full]
    keys_only = [name for name in settings.tensors if name.replace("attn_k.", "attn_v.") not in settings.tensors]
    per_layer = settings.tensors.get("per_layer_token_embd.weight")
    config |= {
        "head_dim": local_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": settings.same("attention.head_count_kv", local_heads),
        "num_global_key_value_heads": settings.same("attention.head_count_kv", [kv_heads[layer] for layer in full]),
        "attention_k_eq_v": bool(keys_only),
        "num_kv_shared_layers": shared,
        "intermediate_size": settings.same("feed_forward_length", single),
        "use_double_wide_mlp": doubled,
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": per_layer.shape[0] if per_layer else 0,
        "enable_moe_block": any(".ffn_gate_inp." in name for name in settings.tensors),
    }
    experts = {
        "num_experts": "expert_count",
        "top_k_experts": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    return config | {name: settings.uniform(key) for name, key in experts.items() if any(settings.by_layer(key, 0))}
