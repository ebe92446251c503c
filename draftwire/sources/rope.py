"""Computes rotary (RoPE) frequencies from a config, in any spelling that transformers reads."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire.errors import require
from draftwire.sources.blocks import unsupported_if

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "longrope")
_OLD_NAMES = {"su": "longrope", "mrope": "default"}  # on text, M-RoPE is the plain one

USE_LONG_FACTOR = "use_long_factor"
"""Our own entry in a LongRoPE's parameters. Without it, the context ends where the short factors do."""


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's rope. `rope_scaling`, the older name of `rope_parameters`, wins."""
    return dict(config.get("rope_scaling") or config.get("rope_parameters") or {})


def rope_type(parameters: Mapping[str, Any]) -> str:
    name = str(parameters.get("rope_type") or parameters.get("type") or "default")
    return _OLD_NAMES.get(name, name)


class Rope:
    """One set of transformers' `rope_parameters`."""

    def __init__(self, parameters: Mapping[str, Any], max_positions: int) -> None:
        self._parameters = given = {key: value for key, value in parameters.items() if value is not None}
        self._type = rope_type(given)
        unsupported_if(self._type not in _ROPE_TYPES, f"the rope type {self._type!r}")
        for key in ("rope_theta", "factor", "attention_factor", "attn_factor"):
            require(0 < given.get(key, 1) < math.inf, f"config.json: the rope's {key} must be a positive number")
        self._theta = float(given["rope_theta"])
        self._original_context = given.get("original_max_position_embeddings", max_positions)
        self.amplitude = 1.0
        self.scaled_context = 0
        if self._type == "yarn":
            factor = given.setdefault("factor", max_positions / self._original_context)
            has_mscales = given.get("mscale") and given.get("mscale_all_dim")
            above, below = (given["mscale"], given["mscale_all_dim"]) if has_mscales else (1, 0)
            growth = 0.1 * math.log(max(factor, 1))
            amplitude = (1 + above * growth) / (1 + below * growth) * given.get("attn_factor", 1)
            self.amplitude = float(given.get("attention_factor", amplitude))
            self.scaled_context = max(int(self._original_context * factor), max_positions)
        elif self._type == "longrope":
            factor = given.get("factor", max_positions / self._original_context)
            amplitude = math.sqrt(1 + math.log(max(factor, 1), self._original_context))
            self.amplitude = float(given.get("attention_factor", amplitude))
            is_long = given.get(USE_LONG_FACTOR)
            given["rope_divisors"] = given["long_factor" if is_long else "short_factor"]
            self.scaled_context = int(max_positions if is_long else min(self._original_context, max_positions))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Rope":
        """Read the rope of a model that has one."""
        parameters = rope_parameters(config)
        by_layer_type = any(isinstance(value, dict) for value in parameters.values())
        unsupported_if(by_layer_type, "a rope for each layer type in this family")
        defaults = {
            "rope_theta": config.get("rope_theta", 1e4),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
        }
        overrides = {key: config[key] for key in ["original_max_position_embeddings"] if key in config}
        return cls(defaults | parameters | overrides, config["max_position_embeddings"])

    def frequencies(self, head_dim: int) -> tuple[float, ...]:
        """Return each rotary pair's radians per position, rounded to fp32."""
        rotary_factor = self._parameters.get("partial_rotary_factor", 1)
        require(0 < rotary_factor <= 1, "config.json: partial_rotary_factor must be above 0 and at most 1")
        width = head_dim if self._type == "proportional" else int(head_dim * rotary_factor)
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        with np.errstate(all="ignore"):
            base = self._scale(1 / (self._theta ** exponents.astype(np.float64)).astype(np.float32), width)
            base = base / np.float32(self._parameters.get("rope_divisors", 1))  # how GGUF stores any scaling
        if self._type == "proportional":
            base[int(rotary_factor * head_dim // 2) :] = 0
        require(len(base) and np.isfinite(base).all(), "config.json: the rope's settings give no usable frequencies")
        return tuple(base.astype(np.float32).tolist())

    def _scale(self, base: NDArray[Any], width: int) -> NDArray[Any]:
        """Divide the frequencies by the factor. Llama 3 and YaRN keep the high ones, and blend those between."""
        given = self._parameters
        if self._type in ("default", "longrope"):
            return base
        factor = given.get("factor", 1) if self._type == "proportional" else given["factor"]
        kept: Any = 0
        if self._type == "llama3":
            low, high = given["low_freq_factor"], given["high_freq_factor"]
            kept = np.clip((self._original_context * base / (2 * math.pi) - low) / (high - low), 0, 1)
        elif self._type == "yarn":
            # The blend runs between the two pairs that make this many rotations within the original context.
            rotations = given.get("beta_fast") or 32, given.get("beta_slow") or 1
            wavelengths = (self._original_context / (2 * math.pi * count) for count in rotations)
            first, last = (width / 2 * math.log(wavelength, self._theta) for wavelength in wavelengths)
            if given.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, width - 1)
            kept = 1 - np.clip((np.arange(len(base), dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
            kept = kept * given.get("extrapolation_factor", 1)
        scaled: NDArray[Any] = (1 - kept) * base / factor + kept * base
        return scaled
